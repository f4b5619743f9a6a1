"""The models that generate text, and requests for each."""

import random
import subprocess
import tempfile
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.workloads import ROOT, lines

_RATE = 16_000
_TEXT, _COUNT = ("STRING", [1]), ("INT64", [1])


def prompts():
    draw = random.Random(0)
    return [
        {"prompt": np.array([line], object), "max_new_tokens": np.array(draw.randint(6, 40))} for line in lines(4, 40)
    ]


def questions():
    draw = random.Random(0)
    return [
        {"question": np.array(b"What does this mean: " + line, object), "max_new_tokens": np.array(draw.randint(6, 24))}
        for line in lines(4, 12)
    ]


def recordings():
    """Spoken by eSpeak NG, and padded with silence to one length, so that every way can merge them."""
    requests = []
    for line in lines(6, 12)[:16]:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            subprocess.run(["espeak-ng", "-s", "150", "-w", file.name, line.decode()], check=True)
            with wave.open(file.name) as sound:
                rate, values = sound.getframerate(), np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        audio = np.interp(np.arange(8 * _RATE) / _RATE, np.arange(len(values)) / rate, values / 2**15, right=0)
        requests.append({"audio": audio[None].astype(np.float32)})
    return requests


@dataclass(frozen=True)
class Workload:
    path: Path
    requests: Callable[[], list[dict]]
    inputs: dict
    """Of the models that ours is compared with."""
    kind: str
    """Names their factories."""
    counts: dict[int, int]
    """By number of clients, the requests of a round."""


WORKLOADS = {
    "distilgpt2": Workload(
        Path(__file__).with_name("model.py"),
        prompts,
        {"prompt": _TEXT, "max_new_tokens": _COUNT},
        "text",
        {1: 8, 8: 24},
    ),
    "chat": Workload(
        Path(__file__).with_name("chat_model.py"),
        questions,
        {"question": _TEXT, "max_new_tokens": _COUNT},
        "chat",
        {1: 4, 8: 16},
    ),
    "whisper": Workload(
        ROOT / "examples/speech_to_text/model.py", recordings, {"audio": ("FP32", [-1])}, "speech", {1: 6, 8: 16}
    ),
}
