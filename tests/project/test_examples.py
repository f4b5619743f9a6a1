"""The examples on published models, with requests that their builds did not see."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from aitune_triton.hub.model_source import model_source
from aitune_triton.hub.request import HubModel
from tests.support.clients import assert_serves, connected, counted, eager_pipeline, import_file, wait_until
from tests.support.commands import ROOT, read_report, run, serving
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
pytestmark = pytest.mark.models


@pytest.mark.parametrize(
    ("name", "layout", "graphs"),
    [
        ("text_embedding", "glue", 1),
        ("image_classification", "ensemble", 1),
        ("text_generation", "glue", 2),
        ("translation", "glue", 3),
        ("speech_to_text", "glue", 3),
        ("text_classification", "glue", 1),
        ("text_to_image", "glue", 3),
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


def test_the_chat_example_streams_from_graphs_for_a_prompt_ten_times_as_long_as_its_samples(tmp_path):
    path = ROOT / "examples" / "chat" / "model.py"
    assert path.read_text() == model_source(HubModel("HuggingFaceTB/SmolLM2-135M-Instruct"))
    run("build", path, "--out", tmp_path / "repo").ok()
    example = import_file(path)
    message = {"role": "user", "content": " ".join(LINES * 9)}
    samples = example.sample_inputs()
    assert len(message["content"]) > 10 * max(len(sample["messages"][0]["content"]) for sample in samples)
    expected = [piece["text"] for piece in example.run(example.load_model(), [message], 20)]
    with serving(tmp_path / "repo") as served:
        curl = re.search(r"^(curl .* -d) ", served.said, re.MULTILINE)[1]
        command = f"{curl} {shlex.quote(json.dumps({'messages': [json.dumps(message)], 'max_tokens': 20}))}"
        events = subprocess.check_output(["sh", "-c", command], text=True, env=os.environ | {"no_proxy": "*"})
        assert [json.loads(line.removeprefix("data: "))["text"] for line in events.splitlines() if line] == expected
        wait_until(lambda: counted(served.metrics_url, 'aitune_module_calls_total.*route="graph"') >= len(expected) - 1)
        assert counted(served.metrics_url, 'aitune_module_calls_total.*route="pytorch"') == 0
