"""The examples with an `accuracy_gate`, for int8 and int4. Each is text to put after the example's own."""

from pathlib import Path

_EMBEDDINGS = """
from aitune_triton import AccuracyGate

def least_cosine(expected, actual):
    return min(torch.cosine_similarity(a["embedding"], b["embedding"]).min() for a, b in zip(expected, actual))

accuracy_gate = AccuracyGate(least_cosine, lambda: [{{"text": [line]}} for line in {lines!r}], at_least=0.98)
"""
_PHOTOS = """
from pathlib import Path
from aitune_triton import AccuracyGate

def photos(files):
    return [{{"image": [Path(file).read_bytes()]}} for file in files]

def sample_inputs():
    return photos({samples!r})

def top_1_agreement(expected, actual):
    return sum(a["label"] == b["label"] for a, b in zip(expected, actual)) / len(expected)

accuracy_gate = AccuracyGate(top_1_agreement, lambda: photos({held_out!r}), at_least=0.98)
"""
_TEXTS = """
from aitune_triton import AccuracyGate

def equal_texts(expected, actual):
    return sum(a == b for a, b in zip(expected, actual)) / len(expected)

def held_out():
    return [{{"prompt": [line], "max_new_tokens": 8}} for line in {lines!r}]

accuracy_gate = AccuracyGate(equal_texts, held_out, at_least=0.75)
"""
_REPLIES = """
from difflib import SequenceMatcher
from aitune_triton import AccuracyGate

def words_of(responses):
    return "".join(response["text"] for response in responses).split()

def shared_words(expected, actual):
    shares = [SequenceMatcher(None, words_of(a), words_of(b)).ratio() for a, b in zip(expected, actual)]
    return sum(shares) / len(shares)

def held_out():
    return [{{"question": f"Explain this: {{line}}", "max_new_tokens": 8}} for line in {lines!r}]

accuracy_gate = AccuracyGate(shared_words, held_out, at_least={at_least})
"""
_SAMPLES, _HELD_OUT = 16, 200


def gated_embeddings(lines: list[bytes]) -> str:
    return _EMBEDDINGS.format(lines=[line.decode() for line in lines])


def gated_texts(lines: list[bytes]) -> str:
    return _TEXTS.format(lines=[line.decode() for line in lines])


def gated_replies(lines: list[bytes], at_least: float) -> str:
    return _REPLIES.format(lines=[line.decode() for line in lines], at_least=at_least)


def gated_photos(files: list[Path]) -> str:
    names = list(map(str, files))
    return _PHOTOS.format(samples=names[:_SAMPLES], held_out=names[_SAMPLES : _SAMPLES + _HELD_OUT])
