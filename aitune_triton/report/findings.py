"""What a report says in words, each thing once. The terminal and the files share it."""

from collections.abc import Iterator, Sequence

from ..records.inspection import display_path
from ..records.options import Layout
from ..records.report import Load, Report, Validation, describe_ratio
from ..records.tuning import Status

_MAX_NAMED = 3


def speed(report: Report) -> str:
    """States the gain over eager PyTorch, at the loads where it has a range."""
    gains = [
        f"{describe_ratio(report.gain_over_eager[count], extremes)} times with {clients(count)}"
        for count, extremes in report.gain_ranges.items()
    ]
    reason = f": {report.why_no_gain}" if report.why_no_gain else ""
    if not gains:
        return f"The speed over eager PyTorch was not measured{reason}."
    return f"Throughput over eager PyTorch: {', '.join(gains)}." + (
        f" Not at the other loads{reason}." if reason else ""
    )


def clients(count: int | str) -> str:
    return "1 client" if int(count) == 1 else f"{count} clients"


def throughput(load: Load) -> str:
    """Writes a load's requests a second, with the range of its rounds."""
    rounds = load.throughput_rounds
    spread = f"{min(rounds):.1f} to {max(rounds):.1f}" if len(rounds) > 1 else "one round"
    return f"{load.throughput:.1f} ({spread})"


def layout(report: Report) -> str:
    """Says how the entry is served, and why."""
    if report.layout == Layout.ENSEMBLE:
        return f"Served as {report.settings.describe()}: {report.layout_reason}."
    return f"Served as {report.settings.describe()}. It is not an ensemble: {report.layout_reason}."


def validation(result: Validation) -> str:
    agreement = "agree with PyTorch" if result.compares_values else "have the form of PyTorch's answers"
    # Only floats have an error, so under a gate an error of 0 would suggest that texts and labels were equal.
    error = f" (largest error {result.largest_error:.2g})" if result.compares_values or result.largest_error else ""
    text = f"{result.requests} served requests {agreement}{error}."
    if result.with_other_tokens:
        text += f" Of these, {result.with_other_tokens} have other tokens, as near ties in 16 bits allow."
    text += f" {len(result.refused)} more, beyond the samples, were refused." if result.refused else ""
    return text + (f" Served, {result.accuracy.describe()}." if result.accuracy else "")


def doubt(report: Report) -> str | None:
    """Says that the regression checks as a whole are inconclusive, if they are."""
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
        more = f" and {len(paths) - _MAX_NAMED} more" if len(paths) > _MAX_NAMED else ""
        yield f"{', '.join(paths[:_MAX_NAMED])}{more} {'is' if len(paths) == 1 else 'are'} not tuned whole: {reason}"


def notes(report: Report) -> list[str]:
    reason = report.models[0].why_not_merged
    merging = [f"The entry has no dynamic_batching: {reason}."] if reason else []
    given = ", ".join(f"{name}={value}" for name, value in report.load_arguments.items())
    loading = [f"load_model() was given {given}."] if given else []
    # Reports of format 2 have a note on the gain, of which `speed` speaks.
    rest = [note for note in report.notes if not note.startswith("The gain over eager")]
    return list(dict.fromkeys([*merging, *loading, *_baselines(report), *rest]))


def _baselines(report: Report) -> Iterator[str]:
    chosen = {attempt.module: attempt for attempt in report.attempts if attempt.status == Status.CHOSEN}
    for other in (
        attempt for attempt in report.attempts if attempt.status == Status.FOR_COMPARISON and attempt.speedup_range
    ):
        ours = chosen.get(other.module)
        gain = f"{describe_ratio(other.speedup or 0, other.speedup_range)} times as fast as PyTorch in fp32"
        if ours and ours.speedup:
            gain += f", and {ours.candidate} {describe_ratio(ours.speedup, ours.speedup_range)} times"
        yield f"In one process, {other.candidate} runs {display_path(other.module)} {gain}."
