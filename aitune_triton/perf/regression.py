"""The regression check of `perf`: holds measured loads to a baseline and to absolute limits."""

import statistics
from collections.abc import Iterator, Sequence

from ..checks.speed import Ratio
from ..records.options import RegressionLimits
from ..records.report import Check, Load


def check_loads(loads: Sequence[Load], baseline: Sequence[Load], options: RegressionLimits) -> tuple[Check, ...]:
    earlier = {load.concurrency: load for load in baseline}
    checks: list[Check] = []
    for load in loads:
        if load.concurrency in earlier:
            checks += _against(load, earlier[load.concurrency], options.max_regression)
        if (most := options.max_p99) is not None:
            detail = f"{load.p99_ms:.2f} ms; the limit is {most:g}"
            checks.append(Check(f"p99 at concurrency {load.concurrency}", load.p99_ms <= most, detail))
    if (least := options.min_throughput) is not None:
        best = max(loads, key=lambda load: load.throughput)
        detail = f"{best.throughput:.1f}/s at concurrency {best.concurrency}; the least allowed is {least:g}"
        checks.append(Check("best throughput", best.throughput >= least, detail))
    return tuple(checks)


def check_pairs(pairs: Sequence[tuple[Load, Load]], max_regression: float) -> Iterator[Check]:
    """Compares our loads with the rival's, over the rounds of every measurement so far."""
    for clients in dict.fromkeys(ours.concurrency for ours, _ in pairs):
        for name, unit, sign in (("throughput", "/s", -1), ("p95", " ms", 1)):
            rounds = [
                figures
                for pair in pairs
                if pair[0].concurrency == clients
                for figures in zip(*(getattr(load, f"{name}_rounds") for load in pair), strict=True)
            ]
            ours, theirs = zip(*rounds, strict=True)
            ratio = Ratio.of(ours, theirs)
            worse, noise = sign * (ratio.median - 1), sign * (ratio.noise**sign - 1)
            now, before = statistics.median(ours), statistics.median(theirs)
            figures = f"{now:.2f}{unit} against {before:.2f}{unit} over {len(rounds)} rounds"
            yield _judge(f"{name} at concurrency {clients}", figures, worse, noise, max_regression)


def most_favourable(checks: Sequence[Check]) -> Check:
    """Chooses among the measurements of one check, as noise only ever slows a server. Of equal ones, the last."""
    return max(reversed(checks), key=lambda check: (check.passed, check.inconclusive))


def percentage(fraction: float) -> str:
    return f"{fraction * 100:.10g}%"


def _judge(name: str, figures: str, worse: float, noise: float, max_regression: float) -> Check:
    """Passes a change that is within the allowance, unless the noise is large enough to hide one that is not."""
    is_clear = noise <= max_regression or worse + noise <= max_regression
    passed = worse <= max_regression and is_clear
    failed = worse > max(max_regression, noise)
    change = f"{abs(worse):.0%} {'worse' if worse > 0 else 'better'}"
    detail = f"{figures}: {change}; {percentage(max_regression)} is allowed, and the noise is {noise:.0%}"
    return Check(name, passed, detail, inconclusive=not (passed or failed))


def _against(load: Load, baseline: Load, max_regression: float) -> Iterator[Check]:
    for name, unit, now, before, rounds in (
        (
            "throughput",
            "/s",
            load.throughput,
            baseline.throughput,
            (load.throughput_rounds, baseline.throughput_rounds),
        ),
        ("p95", " ms", load.p95_ms, baseline.p95_ms, (load.p95_rounds, baseline.p95_rounds)),
    ):
        worse = 1 - now / before if name == "throughput" else now / before - 1
        noise = sum(map(_noise, rounds))
        figures = f"{now:.2f}{unit} against {before:.2f}{unit}"
        yield _judge(f"{name} at concurrency {load.concurrency}", figures, worse, noise, max_regression)


def _noise(rounds: Sequence[float]) -> float:
    """Returns half the range of the rounds, as a part of their median."""
    return (max(rounds) - min(rounds)) / 2 / statistics.median(rounds) if rounds else 0
