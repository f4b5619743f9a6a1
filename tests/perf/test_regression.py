import pytest

from aitune_triton.perf.regression import check_loads, check_pairs
from aitune_triton.records.options import GateOptions
from aitune_triton.records.report import Load


def load(throughput=100, p95=10, spread=0):
    rounds = [tuple(value * (1 + side * spread) for side in (-1, 0, 1)) for value in (throughput, p95)]
    return Load(1, throughput, 5, 8, p95, 20, True, *rounds)


@pytest.mark.parametrize(
    ("now", "options", "failed"),
    [
        (load(91, 10.9), GateOptions(), []),
        (load(200, 5), GateOptions(), []),
        (load(85), GateOptions(), ["throughput at concurrency 1"]),
        (load(p95=12), GateOptions(), ["p95 at concurrency 1"]),
        (load(85), GateOptions(max_regression=0.2), []),
        (load(85, spread=0.2), GateOptions(), []),
        (load(50, spread=0.2), GateOptions(), ["throughput at concurrency 1"]),
        (load(), GateOptions(max_p99=19, min_throughput=101), ["p99 at concurrency 1", "best throughput"]),
    ],
)
def test_a_regression_is_beyond_both_the_allowance_and_the_noise(now, options, failed):
    assert [check.name for check in check_loads([now], [load()], options) if not check.passed] == failed


@pytest.mark.parametrize(
    ("speeds", "is_last", "passed"),
    [
        ((95, 100, 120), False, True),
        ((40, 80, 160), False, False),
        ((40, 80, 160), True, True),
        ((30, 50, 85) * 3, True, False),
    ],
)
def test_noise_calls_for_more_rounds_before_it_excuses_a_rival(speeds, is_last, passed):
    ours, rival = (
        Load(1, 1, 1, 1, 1, 1, False, rounds, (10,) * len(speeds)) for rounds in (speeds, (100,) * len(speeds))
    )
    assert [check.passed for check in check_pairs([(ours, rival)], 0.1, is_last)] == [passed, True]
