"""What the hand-written Python models compute. Each factory takes the path of an example."""

import runpy
from collections.abc import Callable

import torch

Step = Callable[..., dict]


def whole(path: str) -> Step:
    example = runpy.run_path(path)
    model = example["load_model"]()
    if "preprocess" not in example:
        return lambda rows: example["run"](model, [row.decode() for row in rows[:, 0]])
    return lambda rows: example["postprocess"](
        model, example["run"](model, **example["preprocess"](model, list(rows[:, 0])))
    )


def eager_text(path: str) -> Step:
    example = runpy.run_path(path)
    model = example["load_model"]()
    return lambda rows, counts: example["run"](model, [row.decode() for row in rows[:, 0]], int(counts[0, 0]))


def eager_chat(path: str) -> Step:
    example = runpy.run_path(path)
    model = example["load_model"]()

    def answer(rows: object, counts: object) -> dict:
        return {
            "text": ["".join(piece["text"] for piece in example["run"](model, rows.item().decode(), counts.item()))]
        }

    return answer


def eager_conversation(path: str) -> Step:
    return eager_chat(path)


def eager_speech(path: str) -> Step:
    example = runpy.run_path(path)
    model = example["load_model"]()
    return lambda audio: example["run"](model, torch.tensor(audio))


def tokenize(path: str) -> Step:
    tokenizer = runpy.run_path(path)["load_model"]()["tokenizer"]
    options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
    return lambda rows: tokenizer([row.decode() for row in rows[:, 0]], **options)


def pool(_: str) -> Step:
    def mean(hidden: object, mask: object) -> dict:
        weights = torch.tensor(mask).unsqueeze(-1)
        return {"embedding": torch.nn.functional.normalize((torch.tensor(hidden) * weights).sum(1) / weights.sum(1))}

    return mean


def decode(path: str) -> Step:
    example = runpy.run_path(path)
    model = example["load_model"]()
    return lambda rows: example["preprocess"](model, list(rows[:, 0]))


def label(path: str) -> Step:
    example = runpy.run_path(path)
    model = example["load_model"]()
    return lambda logits: example["postprocess"](model, torch.tensor(logits))
