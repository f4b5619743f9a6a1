"""Times the responses within streams. perf_analyzer reports only whole requests."""

import itertools
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tritonclient.utils import InferenceServerException

from ..errors import CheckFailedError
from ..records.report import StreamPace
from ..runtime.values.wire import Arrays
from ..server.entry import Entry

_LEAST_STREAMS = 8


def measure_pace(entry: Entry, requests: Sequence[Arrays], clients: int) -> StreamPace | None:
    """Times the first response of streams, and the gaps between the others. Returns None if none had a response."""

    def waits(request: Arrays) -> list[float]:
        """Returns the milliseconds before each response."""
        moments = [time.perf_counter(), *(time.perf_counter() for _ in entry.stream(request))]
        return [(later - earlier) * 1e3 for earlier, later in itertools.pairwise(moments)]

    turns, start = itertools.islice(itertools.cycle(requests), max(_LEAST_STREAMS, 2 * clients)), time.perf_counter()
    try:
        with ThreadPoolExecutor(clients) as pool:
            streams = list(filter(None, pool.map(waits, turns)))
    except InferenceServerException as error:
        raise CheckFailedError(f"{entry.name} is broken: {error.message()}") from None
    if not streams:
        return None
    gaps = [gap for stream in streams for gap in stream[1:]]
    return StreamPace(
        statistics.median(stream[0] for stream in streams),
        statistics.median(gaps) if gaps else None,
        sum(map(len, streams)) / (time.perf_counter() - start),
    )
