"""Other engines, as Python models would call them. Each factory takes the path of an example, and uses its weights."""

import itertools
import json
import operator
import os
import re
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

Step = Callable[..., dict]
INSTALLED = Path(__file__).parents[2] / "build" / "benchmarks" / "peers"
_LONGEST_CONVERSATION = 2048


def _sentence_transformers(path: str, backend: str, options: dict) -> Step:
    sys.path.insert(0, str(INSTALLED))
    sys.modules["openvino_telemetry"] = None  # It would report each import over the network.
    from sentence_transformers import SentenceTransformer

    (name,) = re.findall(r'^NAME = "(.*)"', Path(path).read_text(), re.MULTILINE)
    model = SentenceTransformer(name, backend=backend, model_kwargs={"export": True, **options})
    return lambda rows: {"embedding": model.encode([row.decode() for row in rows[:, 0]], convert_to_tensor=True)}


def sentence_transformers_onnx(path: str) -> Step:
    return _sentence_transformers(path, "onnx", {"provider": "CPUExecutionProvider"})


def sentence_transformers_openvino(path: str) -> Step:
    # Where the CPU has it, OpenVINO would compute in bfloat16.
    return _sentence_transformers(path, "openvino", {"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}})


def torch_compile(path: str) -> Step:
    example = runpy.run_path(path)
    model = example["load_model"]()
    for module in (part for part in model.values() if isinstance(part, torch.nn.Module)):
        module.compile(dynamic=True)

    def answer(rows: list[bytes]) -> dict:
        if "preprocess" not in example:
            return example["run"](model, [row.decode() for row in rows])
        return example["postprocess"](model, example["run"](model, **example["preprocess"](model, rows)))

    rows = [
        row.encode() if isinstance(row, str) else row
        for sample in example["sample_inputs"]()
        for column in sample.values()
        for row in column
    ]
    with torch.inference_mode():  # So that nothing is compiled while it is measured.
        for batch in (rows[:1], rows[:1] * 2, rows):
            answer(batch)
    return lambda rows: answer(list(rows[:, 0]))


def _ctranslate2(path: str, engine: str) -> tuple[dict, object]:
    """The example's model, and that engine on the same weights in fp32."""
    example = runpy.run_path(path)
    sys.path.append(str(INSTALLED))
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(example["NAME"]).convert(folder, force=True)
        loaded = getattr(ctranslate2.models if engine == "Whisper" else ctranslate2, engine)
        return example["load_model"](), loaded(folder, compute_type="float32", intra_threads=torch.get_num_threads())


def _generating(path: str, as_tokens: Callable[[object, str], list[str]], may_end_early: bool = True) -> Step:
    model, generator = _ctranslate2(path, "Generator")
    tokenizer = model["tokenizer"]

    def generate(rows: object, counts: object) -> dict:
        """A row leaves its batch when it has its tokens."""
        left = counts[:, 0].tolist()

        def has_enough(step: object) -> bool:
            left[step.batch_id] -= 1
            return left[step.batch_id] <= 0

        tokens = [as_tokens(tokenizer, row.decode()) for row in rows[:, 0]]
        lengths = {"max_length": max(left), "min_length": 0 if may_end_early else max(left)}
        results = generator.generate_batch(tokens, include_prompt_in_result=False, callback=has_enough, **lengths)
        return {"text": [tokenizer.decode(result.sequences_ids[0], skip_special_tokens=True) for result in results]}

    return generate


def ctranslate2_text(path: str) -> Step:
    return _generating(path, lambda tokenizer, prompt: tokenizer.tokenize(prompt))


def ctranslate2_chat(path: str) -> Step:
    def as_tokens(tokenizer: object, question: str) -> list[str]:
        conversation = [{"role": "user", "content": question}]
        return tokenizer.tokenize(
            tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
        )

    return _generating(path, as_tokens)


def ctranslate2_conversation(path: str) -> Step:
    def as_tokens(tokenizer: object, conversation: str) -> list[str]:
        text = tokenizer.apply_chat_template(json.loads(conversation), add_generation_prompt=True, tokenize=False)
        return tokenizer.tokenize(text)

    return _generating(path, as_tokens, may_end_early=False)


def onnxruntime_genai_conversation(path: str) -> Step:
    """Answers one request at a time. It keeps the last one's cache, and rewinds that to their common start."""
    sys.path.append(str(INSTALLED))
    import onnxruntime_genai as genai
    from onnxruntime_genai.models import builder

    example = runpy.run_path(path)
    tokenizer = example["load_model"]()["tokenizer"]
    with tempfile.TemporaryDirectory() as folder:
        job = (example["NAME"], "", folder, "fp32", "cpu", os.environ["HF_HUB_CACHE"])
        builder.create_model(*job, **builder.parse_extra_options(*job, ["hf_token=false"]))
        model = genai.Model(folder)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(min_length=_LONGEST_CONVERSATION, max_length=_LONGEST_CONVERSATION)
    generator = genai.Generator(model, parameters)

    def generate(rows: object, counts: object) -> dict:
        ids = tokenizer.apply_chat_template(json.loads(rows.item()), add_generation_prompt=True)["input_ids"]
        are_equal = map(operator.eq, generator.get_sequence(0)[:-1], ids[:-1])
        known = sum(itertools.takewhile(bool, are_equal))
        generator.rewind_to(known)
        generator.append_tokens(ids[known:])
        for _ in range(counts.item()):
            generator.generate_next_token()
        return {"text": [tokenizer.decode(generator.get_sequence(0)[len(ids) :], skip_special_tokens=True)]}

    return generate


def ctranslate2_speech(path: str) -> Step:
    model, whisper = _ctranslate2(path, "Whisper")
    from ctranslate2 import StorageView

    processor = model["processor"]
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def transcribe(audio: object) -> dict:
        features = processor(list(audio), sampling_rate=16_000, return_tensors="np").input_features
        # It makes at most half of `max_length`, so the example's 24 tokens.
        results = whisper.generate(StorageView.from_array(features), [prompt] * len(audio), beam_size=1, max_length=48)
        return {"text": [processor.decode(result.sequences_ids[0], skip_special_tokens=True) for result in results]}

    return transcribe
