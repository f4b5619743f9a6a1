import numpy as np
import pytest

from aitune_triton.backends.precisions import tolerance_for
from aitune_triton.checks.comparison import compare

FP32 = tolerance_for(["fp32"])


@pytest.mark.parametrize(
    ("expected", "actual", "agree"),
    [
        ([1.0, 0.0], [1.0005, 0.00005], True),
        ([1.0, 0.0], [1.0, 0.001], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([1.0], [np.nan], False),
        ([np.inf], [-np.inf], False),
        ([100000], [100001], False),
        ([1.0], [1], False),
        ([1.0, 1.0], [1.0], False),
    ],
)
def test_values_dtypes_and_shapes_count(expected, actual, agree):
    assert (compare({"y": np.array(expected)}, {"y": np.array(actual)}, FP32).problem is None) == agree


@pytest.mark.parametrize(
    ("actual", "agree"), [(b'["a", 0.50001]', True), (b'["b", 0.5]', False), (b'["a", 0.6]', False)]
)
def test_in_json_only_floats_have_a_tolerance(actual, agree):
    rows = [{"y": np.array([row], object)} for row in (b'["a", 0.5]', actual)]
    assert (compare(*rows, FP32, ["y"]).problem is None) == agree


@pytest.mark.parametrize(
    ("expected", "actual", "agree"),
    [
        (b'{"a": 0.1, "b": 0.9}', b'{"b": 0.9, "a": 0.1}', True),
        (b'{"a": 0.1, "b": 0.9}', b'{"b": 0.1, "a": 0.9}', False),
        (b"[null, 0.5]", b"[0.5, null]", False),
        (b"[true]", b"[1]", False),
    ],
)
def test_json_goes_by_keys_and_types(expected, actual, agree):
    rows = [{"y": np.array([row], object)} for row in (expected, actual)]
    assert (compare(*rows, FP32, ["y"]).problem is None) == agree


def test_the_lowest_precision_sets_the_default_and_the_user_overrides_it():
    assert tolerance_for(["fp32", "int8", "fp16"]) == tolerance_for(["int8"])
    given = tolerance_for(["int8"], rtol=0, atol=1e-6)
    assert (given.rtol, given.atol, given.scaled) == (0, 1e-6, False)
