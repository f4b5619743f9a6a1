import subprocess
import sys

import pytest
import torch

from tests.support.commands import QUICK, build, linear, run

LAYER = "def load_model(): return nn.Linear(4, 2)\n"
ONE_SAMPLE = "def sample_inputs(): return [torch.randn(2, 4)]\n"
COUNTER = """
class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        {setup}
    def forward(self, x):
        self.seen += 1
        return x + self.seen
def load_model(): return nn.Sequential(nn.Linear(4, 4), Counter())
"""
SHAPES = "from aitune_triton import BatchDim, DynamicDim\ndynamic_shapes = "

BAD_MODELS = {
    "no load_model": (ONE_SAMPLE, "load_model"),
    "no sample_inputs": (LAYER, "sample_inputs"),
    "syntax error": ("def load_model(:", "SyntaxError"),
    "no samples": (LAYER + "def sample_inputs(): return []", "no samples"),
    "unknown keyword": (LAYER + "def sample_inputs(): return [{'wrong': torch.ones(1, 4)}]", "does not fit"),
    "ranks differ": (LAYER + "def sample_inputs(): return [torch.ones(1, 4), torch.ones(1, 2, 4)]", "ample 2"),
    "raises on a sample": (LAYER + "def sample_inputs(): return [torch.ones(1, 5)]", "ample 1"),
    "state in an attribute": (COUNTER.format(setup="self.seen = 0") + ONE_SAMPLE, "module '1'"),
    "state in a buffer": (
        COUNTER.format(setup="self.register_buffer('seen', torch.zeros(1))") + ONE_SAMPLE,
        "module '1'",
    ),
    "shape of no input": (LAYER + ONE_SAMPLE + SHAPES + "{'nobody': (BatchDim(max=4), 4)}", "nobody"),
    "sample out of bounds": (LAYER + ONE_SAMPLE + SHAPES + "{'input': (BatchDim(max=1), 4)}", "'input'"),
}


def assert_refused(outcome, code, words):
    assert outcome.code == code, outcome.said
    assert words in outcome.err
    assert "aitune_triton/" not in outcome.said


@pytest.mark.parametrize(("source", "words"), BAD_MODELS.values(), ids=BAD_MODELS)
def test_a_bad_model_gets_one_message_and_no_repository(source, words, tmp_path):
    assert_refused(build(tmp_path, source), 2, words)
    assert [path.name for path in tmp_path.iterdir()] == ["model.py"]


def test_an_exception_shows_the_users_line(tmp_path):
    outcome = build(tmp_path, ONE_SAMPLE + "def load_model(): return {}['weights']")
    assert_refused(outcome, 2, "return {}['weights']")
    assert 'model.py", line 4' in outcome.err


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--out", "model.py/repo"], 2, "Cannot write"),
        (["--name", "a/b"], 2, "cannot name a Triton model"),
        (["--report-dir", "repo/reports"], 2, "outside"),
        (["--set", "size=3"], 2, "--set does not fit load_model()"),
        (["--set", "size"], 2, "NAME=VALUE"),
        (["--min-share", "2"], 2, "--min-share"),
        (["--concurrency", "1,x"], 2, "1,8"),
        (["--triton-release", "19.01"], 2, "24.10"),
        (["--tritonserver", "/no/such/server"], 3, "/no/such/server"),
    ],
)
def test_bad_options(flags, code, words, tmp_path):
    assert_refused(build(tmp_path, linear(), *flags), code, words)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("flags", [("--backend", "tensorrt"), ("--device", "cuda")])
def test_a_missing_gpu_says_what_to_install(flags, tmp_path):
    assert_refused(build(tmp_path, linear(), *flags, base=()), 3, "CUDA build of PyTorch")


def test_a_missing_file(tmp_path):
    assert_refused(run("build", "absent.py", "--out", "repo", *QUICK, cwd=tmp_path), 2, "absent.py")


@pytest.mark.parametrize("command", ["serve", "verify", "perf"])
def test_a_folder_that_is_no_repository(command, tmp_path):
    assert_refused(run(command, tmp_path), 2, str(tmp_path))


def test_a_report_of_the_users_own_is_not_overwritten(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    assert_refused(build(tmp_path, linear()), 2, "--report-dir")
    assert (tmp_path / "report.md").read_text() == "mine"


def test_the_ensemble_layout_names_the_line_that_prevents_it(tmp_path):
    source = LAYER + ONE_SAMPLE + "def run(model, x):\n    if x.sum() > 1e9:\n        x = -x\n    return model(x)"
    assert_refused(build(tmp_path, source, "--layout", "ensemble"), 2, "if x.sum() > 1e9")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "aitune_triton", "build", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--out" in done.stdout
    assert not imported & {"torch", "numpy", "onnx", "tritonclient"}


def test_a_model_that_dies_in_the_server_does_not_hang_the_build(tmp_path):
    dies = "import os\nif 'AITUNE_TRITON_PYTHON' in os.environ: os._exit(1)\n"
    dies += "def run(model, x): return model(x)"
    assert_refused(build(tmp_path, linear() + dies, "--layout=glue"), 1, "Triton did not start")
