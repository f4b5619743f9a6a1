"""A few seeds of `benchmarks.programs`."""

import ast

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from benchmarks.programs.checking import check_program, fault_in
from benchmarks.programs.generator import program


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_generated_program_is_served_as_pytorch_runs_it(seed):
    verdict = check_program(seed)
    assert not verdict.faults, program(seed)
    assert verdict.answered > verdict.refused


def test_each_seed_has_a_program_of_its_own():
    programs = [ast.dump(ast.parse(program(seed).replace(f"manual_seed({seed})", "seed()"))) for seed in range(3, 300)]
    assert len(set(programs)) == len(programs)
    assert program(7) == program(7)


def test_a_wrong_answer_and_a_crash_are_faults_and_a_refusal_is_none():
    expected = {"out": np.zeros(2, "f")}
    refusal, crash = (InferenceServerException("no", f"StatusCode.{code}") for code in ("INVALID_ARGUMENT", "INTERNAL"))
    assert not fault_in(expected, expected, False)
    assert not fault_in(refusal, expected, False)
    assert "differs" in fault_in({"out": np.ones(2, "f")}, expected, False)
    assert "PyTorch raises" in fault_in(expected, None, False)
    assert "a crash" in fault_in(crash, expected, False)
    assert "only among others" in fault_in(refusal, expected, True)
