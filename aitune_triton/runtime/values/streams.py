"""Makes one answer of all the responses of a stream or a sequence, and one request of a sequence's requests.

They are then stored and compared like any other.
"""

from collections.abc import Iterable

from .wire import Arrays


def joined(responses: Iterable[Arrays]) -> Arrays:
    """Joins the responses of a stream into one answer, in which output `x` of the third is `2/x`."""
    return {f"{number}/{name}": array for number, arrays in enumerate(responses) for name, array in arrays.items()}


def responses_in(answer: Arrays, streams: bool = True) -> list[Arrays]:
    if not streams:
        return [answer]
    responses: dict[str, Arrays] = {}
    for key, array in answer.items():
        number, _, name = key.partition("/")
        responses.setdefault(number, {})[name] = array
    return list(responses.values())
