import numpy as np

from aitune_triton.capture.survey.batch_axis import find_batch_axes
from aitune_triton.capture.survey.probes import resize
from aitune_triton.checks.comparison import compare
from aitune_triton.records.tolerance import Tolerance


def test_inputs_whose_rows_depend_on_each_other_all_keep_their_batch_axis():
    def answer(request):
        return {"y": (request["x"] + request["shift"] ** 2 - request["shift"].mean(0)).sum(1)}

    sample = {"x": np.ones((1, 4), "f"), "shift": np.arange(4, dtype="f")[None]}
    axes = find_batch_axes(answer, [sample], lambda first, second: compare(first, second, Tolerance(1e-3, 1e-4)))
    assert axes == (("x", 0), ("shift", 0))


def test_a_mask_of_floats_is_still_one_in_a_larger_batch():
    resized = resize({"mask": np.array([[1, 0]], "f"), "x": np.full((1, 1), 2, "f")}, {("mask", 0): 2, ("x", 0): 2})
    assert resized["mask"].tolist() == [[1, 0], [1, 0]]
    assert resized["x"][0] != resized["x"][1]
