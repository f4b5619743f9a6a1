"""Each generated model.py, run in plain PyTorch, against the answer of the checkpoint's own library."""

import io
import threading

import pytest
import torch
import transformers
from PIL import Image

from aitune_triton import RefusedError
from aitune_triton.hub.request import HubTask
from tests.hub import checkpoints
from tests.hub.checkpoints import CONTEXT, generated

TEXTS = ["Tea?", "Crème brûlée for TWO", "a line that is longer than any of these encoders can take " * 3]
CONVERSATION = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Good night"}]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


def assert_embeds_as_the_library(library, folder, **options):
    module, pipeline = generated(folder, **options)
    encoder = library.SentenceTransformer(str(folder), device="cpu")
    expected = torch.stack([encoder.encode(text, convert_to_tensor=True) for text in TEXTS])
    torch.testing.assert_close(pipeline({"text": TEXTS})["embedding"], expected, atol=1e-4, rtol=1e-4)
    assert module.api == "embeddings"
    return module


@pytest.mark.parametrize(
    ("pooling", "normalizes", "needs_the_library"),
    [
        ("mean_tokens", True, False),
        ("cls_token", False, False),
        ("max_tokens", False, False),
        ("lasttoken", True, False),
        ("weightedmean_tokens", False, True),
    ],
)
def test_embeddings_have_the_checkpoints_own_pooling(library, tmp_path, pooling, normalizes, needs_the_library):
    folder = checkpoints.sentence_encoder(tmp_path / "old", f"pooling_mode_{pooling}", normalizes)
    library.SentenceTransformer(str(folder), device="cpu").save(str(tmp_path / "new"), create_model_card=False)
    for layout in ("old", "new"):
        module = assert_embeds_as_the_library(library, tmp_path / layout)
        assert hasattr(module, "SentenceTransformer") == needs_the_library


@pytest.mark.parametrize("extra", ["lower case", "prompt", "dense layer"])
def test_embeddings_keep_all_else_that_the_checkpoint_does(library, tmp_path, extra):
    folder = checkpoints.sentence_encoder(tmp_path / "encoder")
    if extra == "lower case":
        checkpoints.edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    elif extra == "prompt":
        settings = {"prompts": {"query": "find: "}, "default_prompt_name": "query"}
        checkpoints.write_json(folder / "config_sentence_transformers.json", settings)
    else:
        encoder = library.SentenceTransformer(str(folder), device="cpu")
        encoder.append(library.base.modules.Dense(16, 4))
        encoder.save(str(folder := tmp_path / "dense"), create_model_card=False)
    assert_embeds_as_the_library(library, folder)


def test_a_bare_encoder_is_pooled_by_the_mean_when_asked(library, tmp_path):
    assert_embeds_as_the_library(library, checkpoints.bert(tmp_path / "bare"), task=HubTask.EMBEDDINGS)


@pytest.mark.parametrize("activation", [None, "linear.Identity", "activation.Tanh"])
def test_a_reranker_scores_as_a_cross_encoder_does(library, tmp_path, activation):
    settings = {"sbert_ce_default_activation_function": activation and f"torch.nn.modules.{activation}"}
    folder = checkpoints.bert(tmp_path / "old", "BertForSequenceClassification", num_labels=1, **settings)
    ranker = library.CrossEncoder(str(folder), device="cpu")
    ranker.save(str(tmp_path / "new"), create_model_card=False)
    expected = ranker.predict([("tea", text) for text in TEXTS], convert_to_tensor=True)
    for layout in ("old", "new"):
        module, pipeline = generated(tmp_path / layout)
        torch.testing.assert_close(pipeline({"query": "tea", "documents": TEXTS})["score"], expected)
        assert module.api == "rerank"
        assert hasattr(module, "CrossEncoder") == (activation == "activation.Tanh")


def assert_labels(answer, expected):
    assert answer["label"] == [row["label"] for row in expected]
    assert answer["score"].tolist() == pytest.approx([row["score"] for row in expected], abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"id2label": {0: "rain", 1: "wind", 2: "sun"}, "problem_type": "multi_label_classification"},
        {"num_labels": 1, "problem_type": "regression"},
    ],
)
def test_a_text_classifier_answers_as_the_pipeline_does(tmp_path, settings):
    folder = checkpoints.bert(tmp_path / "labels", "BertForSequenceClassification", **settings)
    _, pipeline = generated(folder, task=HubTask.TEXT_CLASSIFICATION if "num_labels" in settings else None)
    expected = transformers.pipeline("text-classification", str(folder))(TEXTS, truncation=True, max_length=64)
    assert_labels(pipeline({"text": TEXTS}), expected)


def test_an_image_classifier_answers_as_the_pipeline_does_and_refuses_other_files(tmp_path):
    folder = checkpoints.image_classifier(tmp_path / "vit")
    _, pipeline = generated(folder)
    turned, grey, orientation = io.BytesIO(), io.BytesIO(), Image.Exif()
    orientation[0x0112] = 6
    Image.linear_gradient("L").convert("RGB").save(turned, "JPEG", exif=orientation)
    Image.radial_gradient("L").save(grey, "PNG")
    expected = transformers.pipeline("image-classification", str(folder))([Image.open(turned), Image.open(grey)])
    assert_labels(pipeline({"image": [turned.getvalue(), grey.getvalue()]}), [rows[0] for rows in expected])
    for broken in (b"not a picture", grey.getvalue()[:200]):
        with pytest.raises(RefusedError, match="input 'image'"):
            pipeline({"image": [broken]})


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return generated(checkpoints.llama(tmp_path_factory.mktemp("chat") / "llama", repetition_penalty=1.2))[1]


def reply_of(pipeline, **request):
    responses = pipeline(request)
    return responses[-1] | {"text": "".join(response["text"] for response in responses)}


def library_tokens(pipeline, **options):
    inputs = pipeline.model["tokenizer"].apply_chat_template(
        CONVERSATION, add_generation_prompt=True, return_tensors="pt"
    )
    length = inputs["input_ids"].shape[1]
    return length, pipeline.model["lm"].generate(**inputs, **options)[0, length:].tolist()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_p": 0.8}])
def test_a_chat_streams_what_generate_makes(chat, sampling):
    torch.manual_seed(1)
    length, tokens = library_tokens(chat, max_new_tokens=40, do_sample=bool(sampling), **sampling)
    torch.manual_seed(1)
    assert reply_of(chat, messages=CONVERSATION, max_tokens=40, **sampling) == {
        "text": chat.model["tokenizer"].decode(tokens, skip_special_tokens=True),
        "prompt_tokens": length,
        "completion_tokens": 40,
        "finish_reason": "length",
    }
    assert len(chat({"messages": CONVERSATION, "max_tokens": 40})) > 10


def test_a_chat_ends_before_a_stop_string_that_spans_tokens(chat):
    whole = reply_of(chat, messages=CONVERSATION, max_tokens=40)["text"]
    stop = next(whole[at : at + 3] for at in range(5, 35) if whole[at : at + 3].isascii())
    threads = threading.active_count()
    reply = reply_of(chat, messages=CONVERSATION, max_tokens=40, stop=["never said", stop])
    assert (reply["text"], reply["finish_reason"]) == (whole[: whole.index(stop)], "stop")
    assert reply["completion_tokens"] < 40
    assert threading.active_count() == threads


def test_a_chat_that_ends_by_itself_at_its_last_token_has_stopped(chat, monkeypatch):
    _, tokens = library_tokens(chat, max_new_tokens=3)
    monkeypatch.setattr(chat.model["lm"].generation_config, "eos_token_id", [256, tokens[-1]])
    assert reply_of(chat, messages=CONVERSATION, max_tokens=3)["finish_reason"] == "stop"


def test_a_chat_without_a_limit_fills_the_context(chat):
    reply = reply_of(chat, messages=[{"role": "user", "content": "a" * (CONTEXT - 22)}])
    assert (reply["prompt_tokens"] + reply["completion_tokens"], reply["finish_reason"]) == (CONTEXT, "length")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, "'messages' has .* context"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'messages': no tools"),
        ({"messages": []}, "'messages'"),
        ({"max_tokens": CONTEXT}, "'max_tokens' must be from 1 to"),
        ({"max_tokens": 0}, "'max_tokens' must be from 1 to"),
        ({"temperature": float("nan")}, "'temperature'"),
        ({"stop": [""]}, "'stop'"),
    ],
)
def test_a_chat_refuses_what_it_cannot_answer(chat, change, message):
    with pytest.raises(RefusedError, match=message):
        chat({"messages": CONVERSATION} | change)


def test_a_model_without_a_chat_template_completes_text_with_its_own_sampling(tmp_path):
    module, pipeline = generated(checkpoints.llama(tmp_path / "base", False, do_sample=True, temperature=0.6))
    tokenizer = pipeline.model["tokenizer"]
    torch.manual_seed(2)
    tokens = pipeline.model["lm"].generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=20)[0, 4:]
    torch.manual_seed(2)
    assert reply_of(pipeline, prompt="Once", max_tokens=20)["text"] == tokenizer.decode(
        tokens, skip_special_tokens=True
    )
    assert module.api == "completions"


def test_whisper_hears_all_of_a_recording_and_takes_a_language_and_a_prompt(tmp_path):
    module, pipeline = generated(checkpoints.whisper(tmp_path / "whisper"))
    processor, whisper = pipeline.model["processor"], pipeline.model["whisper"]
    assert (module.api, module.sampling_rate) == ("transcriptions", 8000)
    audio = torch.randn(20_000, generator=torch.Generator().manual_seed(0))

    def library_text(sound, reading, **options):
        features = processor(sound.numpy(), sampling_rate=8000, return_tensors="pt", **reading)
        tokens = whisper.generate(**features, task="transcribe", **options)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()

    short = library_text(audio[:5000], {}, language="fr", prompt_ids=torch.tensor(processor.get_prompt_ids("Oui")))
    assert pipeline({"audio": audio[:5000], "language": "fr", "prompt": "Oui"})["text"] == short != ""
    whole = library_text(audio, {"truncation": False, "padding": "longest"}, return_timestamps=True)
    assert pipeline({"audio": audio})["text"] == whole != pipeline({"audio": audio[:8000]})["text"]
    for name, value in {"language": "xx", "prompt": "long " * 9, "audio": audio[:0]}.items():
        with pytest.raises(RefusedError, match=f"input '{name}'"):
            pipeline({"audio": audio} | {name: value})
