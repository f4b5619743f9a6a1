"""The examples on published models, with requests that their builds did not see."""

import re
import subprocess
import sys

import pytest

from tests.support.clients import assert_serves, connected, eager_pipeline, import_file
from tests.support.commands import ROOT, read_report, run
from tests.support.docs import snippets

LINES = ["Nobody expected the shop to open on Sunday.", "Rain again, all day.", "What a fine little café this is!"]
REQUESTS = {
    "text_embedding": lambda _: [{"text": LINES}, {"text": LINES[:1]}, {"text": [" ".join(LINES * 40)]}],
    "image_classification": lambda example: [{"image": [example.jpeg((300, 200), (-1, -1, 0, 0))] * 2}],
    "text_generation": lambda _: [{"prompt": LINES}, *({"prompt": [line]} for line in LINES)],
    "translation": lambda _: [{"english": LINES}, *({"english": [line]} for line in LINES)],
    "speech_to_text": lambda example: [{"audio": example.tone(2, 330)}],
    "text_classification": lambda _: [{"inputs": LINES}, {"inputs": LINES[:1]}],
    "text_to_image": lambda _: [{"prompt": ["a green hill"], "steps": 3}],
}
SLOW = pytest.mark.models


@pytest.mark.parametrize(
    ("name", "layout", "graphs"),
    [
        ("text_embedding", "glue", 1),
        ("image_classification", "ensemble", 1),
        pytest.param("text_generation", "glue", 2, marks=SLOW),
        pytest.param("translation", "glue", 3, marks=SLOW),
        pytest.param("speech_to_text", "glue", 3, marks=SLOW),
        pytest.param("text_classification", "glue", 1, marks=SLOW),
        pytest.param("text_to_image", "glue", 3, marks=SLOW),
    ],
)
def test_an_example_is_served_as_pytorch_answers(name, layout, graphs, tmp_path):
    path, repository = ROOT / "examples" / name / "model.py", tmp_path / "repo"
    flags = ["--backend=onnxruntime", "--device=cpu", "--no-perf", "--min-share=0.01"]
    outcome = run("build", path, "--out", repository, *flags).ok()
    assert read_report(tmp_path)["layout"] == layout
    example = import_file(path)
    with connected(repository) as client:
        ran = assert_serves(client, repository, eager_pipeline(example), REQUESTS[name](example))
        assert sum(client.get_model_config(model).config.backend == "onnxruntime" for model in ran) >= graphs, (
            outcome.out
        )
        if name == "text_embedding":
            (snippet,) = snippets("README.md", "python")
            script = re.sub(r"127\.0\.0\.1:\d+", client.server.url, snippet).replace('"embed"', '"model"')
            assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(1, 384)\n"
