"""The models that the benchmarks serve, and requests that their builds have not seen."""

import importlib.util
import io
import random
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType

from PIL import Image

ROOT = Path(__file__).parents[1]
WORK = ROOT / "build" / "benchmarks"
COMMAND = [sys.executable, "-m", "aitune_triton"]
_ROWS = 64


def lines(fewest_words: int, most_words: int) -> list[bytes]:
    """Runs of words from Python's language reference."""
    words, draw = re.findall(r"\b[a-z]+\b", topics["execmodel"] + topics["objects"]), random.Random(0)
    starts = draw.sample(range(len(words) - most_words), _ROWS)
    return [" ".join(words[start : start + draw.randint(fewest_words, most_words)]).encode() for start in starts]


def pictures() -> list[bytes]:
    """Fractals, at the sizes of small photos."""
    draw, files = random.Random(0), [io.BytesIO() for _ in range(_ROWS // 4)]
    for file in files:
        size, left = (draw.randint(300, 640), draw.randint(240, 480)), draw.uniform(-1.5, 0)
        bands = [Image.effect_mandelbrot(size, (left, -0.8, left + 1, 0.2), depth) for depth in (20, 50, 100)]
        Image.merge("RGB", bands).save(file, "JPEG")
    return [file.getvalue() for file in files]


@dataclass(frozen=True)
class Workload:
    example: str
    input_name: str
    rows: Callable[[], list[bytes]]
    is_text: bool

    @property
    def path(self) -> Path:
        return ROOT / "examples" / self.example / "model.py"

    def source(self) -> ModuleType:
        spec = importlib.util.spec_from_file_location(self.example, self.path)
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module


WORKLOADS = {
    "minilm": Workload("text_embedding", "text", lambda: lines(4, 30), True),
    "resnet": Workload("image_classification", "image", pictures, False),
    "distilgpt2": Workload("text_generation", "prompt", lambda: lines(4, 12), True),
}


def build(model: Path, folder: Path, *flags: str) -> Path:
    """The repository; its report is beside it."""
    subprocess.run([*COMMAND, "build", model, "--out", folder / "repo", *flags], check=True, stdout=sys.stderr)
    return folder / "repo"
