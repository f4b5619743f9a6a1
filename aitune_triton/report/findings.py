"""What a report says in words, each thing once. The terminal and the files share it."""

from collections.abc import Iterator, Sequence

from ..records.inspection import display_path
from ..records.report import Load, Report, Validation
from ..records.tuning import Status

_MOST_NAMED = 3


def speed(report: Report) -> str:
    if not report.gain_over_eager:
        return "The speed over eager PyTorch was not measured."
    gains = [f"{gain:.2f} times with {n} client{'s' * (n != '1')}" for n, gain in report.gain_over_eager.items()]
    return f"Throughput over eager PyTorch: {', '.join(gains)}."


def validation(result: Validation) -> str:
    agreement = "agree with PyTorch" if result.compares_values else "have the form of PyTorch's answers"
    text = f"{result.requests} served requests {agreement} (largest error {result.largest_error:.2g})."
    text += f" {len(result.refused)} more, beyond the samples, were refused." if result.refused else ""
    return text + (f" Served, {result.accuracy.describe()}." if result.accuracy else "")


def doubt(report: Report) -> str | None:
    """Says that the gate as a whole is inconclusive, if it is."""
    if report.failure or not any(check.inconclusive for check in report.checks):
        return None
    return "Inconclusive: the noise could hide a regression. Measure on a quieter machine."


def stream_paces(loads: Sequence[Load]) -> Iterator[str]:
    for load in loads:
        if pace := load.stream:
            gap = "" if pace.between_responses_ms is None else f", then one every {pace.between_responses_ms:.1f} ms"
            yield (
                f"At concurrency {load.concurrency}: the first response after {pace.first_response_ms:.1f} ms{gap}; "
                f"{pace.responses_per_second:.1f} responses a second."
            )


def graph_sizes(report: Report) -> list[str]:
    return [
        f"A graph of {display_path(path)} takes {sizes}."
        for path, graphs in report.graph_sizes.items()
        for sizes in dict.fromkeys(graphs)
    ]


def left_in_pytorch(report: Report) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for path, reason in report.left_in_pytorch.items():
        by_reason.setdefault(reason, []).append(display_path(path))
    for reason, paths in by_reason.items():
        more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
        yield f"{', '.join(paths[:_MOST_NAMED])}{more} {'is' if len(paths) == 1 else 'are'} not tuned whole: {reason}"


def notes(report: Report) -> list[str]:
    reason = report.models[0].why_not_merged
    merging = [f"The entry has no dynamic_batching: {reason}."] if reason else []
    given = ", ".join(f"{name}={value}" for name, value in report.load_arguments.items())
    loading = [f"load_model() was given {given}."] if given else []
    # `speed` says whether the gain was measured.
    rest = [note for note in report.notes if not note.startswith("The gain over eager")]
    return list(dict.fromkeys([*report.warnings, *merging, *loading, *_baselines(report), *rest]))


def _baselines(report: Report) -> Iterator[str]:
    chosen = {attempt.module: attempt for attempt in report.attempts if attempt.status == Status.CHOSEN}
    for other in (attempt for attempt in report.attempts if attempt.status == Status.FOR_COMPARISON):
        ours = chosen.get(other.module)
        beside = f", and {ours.candidate} {ours.speedup:.2f} times" if ours and ours.speedup else ""
        gain = f"{other.speedup:.2f} times as fast as PyTorch in fp32{beside}"
        yield f"In one process, {other.candidate} runs {display_path(other.module)} {gain}."
