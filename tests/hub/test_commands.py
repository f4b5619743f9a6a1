"""`init`, `inspect` and `build` on a checkpoint's folder."""

import ast
import json
import shutil
import urllib.error
import urllib.request

import pytest

from aitune_triton.errors import BadInputError
from aitune_triton.hub.model_source import model_source
from aitune_triton.hub.request import HubModel, HubTask
from tests.hub import checkpoints
from tests.support.clients import counted, import_file, wait_until
from tests.support.commands import run, serving


def test_init_writes_the_file_for_a_folder_of_any_name_and_replaces_nothing(tmp_path):
    folder = checkpoints.sentence_encoder(tmp_path / 'my "é" encoder')
    outcome = run("init", f"hf:{folder.name}", cwd=tmp_path).ok()
    assert "build model.py --name my_encoder" in outcome.out
    assert (tmp_path / "model.py").read_text() == model_source(HubModel(folder))
    assert import_file(tmp_path / "model.py").load_model()["encoder"].name_or_path == str(folder)
    (tmp_path / "model.py").write_text("edited")
    outcome = run("init", folder, cwd=tmp_path)
    assert (outcome.code, (tmp_path / "model.py").read_text()) == (2, "edited")
    assert "model.py exists" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "hf:not a/name/at all"], "neither a folder nor a name on the hub"),
        (["init", "missing"], "There is no folder"),
        (["build", ".", "--out=repo/inner"], "has no config.json"),
        (["build", "model.py", "--out=repo", "--task=chat"], "--task and --trust-remote-code are for"),
        (["inspect", ".", "--set=checkpoint=other"], "--set is for"),
    ],
)
def test_bad_usage_is_explained(tmp_path, arguments, message):
    outcome = run(*arguments, cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert outcome.code == 2
    assert message in outcome.err


def described(folder, **config):
    checkpoints.write_json(folder / "config.json", {"model_type": "bert", "vocab_size": 9} | config)
    return folder


@pytest.mark.parametrize(
    ("architecture", "task", "message"),
    [
        ("BertForMaskedLM", None, "does not say what it is for. Give --task embeddings"),
        ("BertForMaskedLM", HubTask.TEXT_CLASSIFICATION, "cannot serve text-classification"),
        ("GPT2LMHeadModel", HubTask.CHAT, "cannot serve chat. Give --task completions"),
        ("BertForQuestionAnswering", None, "none of the known kinds"),
    ],
)
def test_a_task_that_the_weights_were_not_trained_for_is_refused(tmp_path, architecture, task, message):
    with pytest.raises(BadInputError, match=message):
        model_source(HubModel(described(tmp_path, architectures=[architecture]), task))


def test_a_checkpoints_own_code_runs_only_when_asked(tmp_path):
    own_code = {"auto_map": {"AutoModelForSequenceClassification": "modeling.Net"}}
    model = described(tmp_path, architectures=["OwnForSequenceClassification"], **own_code)
    with pytest.raises(BadInputError, match="--trust-remote-code"):
        model_source(HubModel(model))
    assert "trust_remote_code=True" in model_source(HubModel(model, trust_remote_code=True))

    source = model_source(HubModel(described(tmp_path, architectures=["BertForSequenceClassification"], **own_code)))
    assert source.count("trust_remote_code=False") == source.count("from_pretrained") == 2

    checkpoints.write_json(tmp_path / "modules.json", [{"path": "", "type": "own_module.Transformer"}])
    with pytest.raises(BadInputError, match="--trust-remote-code"):
        model_source(HubModel(model))


def test_no_text_of_a_checkpoint_becomes_code(tmp_path):
    text = "print('from the checkpoint')"
    model = described(tmp_path, architectures=["LlamaForCausalLM"], max_position_embeddings=text)
    assert text not in ast.unparse(ast.parse(model_source(HubModel(model))))
    checkpoints.write_json(model / "generation_config.json", {"top_p": text})
    with pytest.raises(BadInputError, match="top_p must be a number"):
        model_source(HubModel(model))


def test_a_chat_checkpoint_is_built_and_serves_its_whole_signature_without_its_folder(tmp_path):
    folder = checkpoints.llama(tmp_path / "tiny-chat")
    _, pipeline = checkpoints.generated(folder)
    run("build", folder, "--out", "repo", "--backend=onnxruntime", "--device=cpu", "--no-perf", cwd=tmp_path).ok()
    shutil.rmtree(folder)
    messages = [{"role": role, "content": "Hello there"} for role in ("system", "user", "assistant", "user")]
    whole = "".join(response["text"] for response in pipeline({"messages": messages, "max_tokens": 30}))
    stop = ["never said", next(letter for letter in whole[8:] if letter.isascii() and letter.isprintable())]

    with serving(tmp_path / "repo") as served:

        def stream(messages, **fields):
            body = json.dumps({"messages": list(map(json.dumps, messages)), **fields}).encode()
            url = f"http://127.0.0.1:{served.http_port}/v2/models/tiny-chat/generate_stream"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body) as reply:
                return [json.loads(line.removeprefix(b"data: ")) for line in reply if line.strip()]

        events = stream(messages, max_tokens=30, stop=stop)
        assert "".join(event["text"] for event in events) == whole[: whole.index(stop[1])]
        assert events[-1]["finish_reason"] == "stop"
        sampled = [stream(messages, max_tokens=30, temperature=1.5, top_p=0.9, seed=seed) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]
        for request, message in [
            ({"messages": messages, "top_k": 3}, "no input 'top_k'"),
            ({"messages": [{"role": "user"}]}, "messages[0] has no 'content'"),
            ({"messages": messages * 9}, "the model's context"),
        ]:
            with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
                stream(**request)
            assert message in refusal.value.read().decode()
        wait_until(lambda: counted(served.metrics_url, 'aitune_module_calls_total.*route="graph"') > 10, 10)
        assert counted(served.metrics_url, 'aitune_module_calls_total.*route="pytorch"') == 0
