"""The models that the benchmarks serve, and requests that their builds have not seen."""

import importlib.util
import io
import os
import random
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType

from huggingface_hub.constants import HF_HOME
from PIL import Image

from aitune_triton.host.files import cache_folder
from benchmarks.variants import gated_embeddings, gated_photos

ROOT = Path(__file__).parents[1]
WORK = ROOT / "build" / "benchmarks"
COMMAND = [sys.executable, "-m", "aitune_triton"]
_ROWS = 64


def lines(fewest_words: int, most_words: int) -> list[bytes]:
    """Runs of words from Python's language reference."""
    words, draw = re.findall(r"\b[a-z]+\b", topics["execmodel"] + topics["objects"]), random.Random(0)
    starts = draw.sample(range(len(words) - most_words), _ROWS)
    return [" ".join(words[start : start + draw.randint(fewest_words, most_words)]).encode() for start in starts]


def photos() -> list[Path]:
    """The JPEG files of the folder that PHOTOS names, shuffled."""
    files = sorted(Path(os.environ["PHOTOS"]).absolute().iterdir()) if os.environ.get("PHOTOS") else []
    files = [file for file in files if file.suffix.lower() in (".jpg", ".jpeg")]
    return random.Random(0).sample(files, len(files))


def pictures() -> list[bytes]:
    """Photographs if there are any; or else fractals, at the sizes of small photos."""
    if files := photos():
        return [file.read_bytes() for file in files[-_ROWS // 4 :]]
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
    peers: tuple[str, ...] = ()
    """Factories in `by_hand/peers.py`."""
    gated: Callable[[], str | None] = lambda: None
    """What the example needs besides for a build in int8; None if there is none."""

    @property
    def path(self) -> Path:
        return ROOT / "examples" / self.example / "model.py"

    def source(self) -> ModuleType:
        spec = importlib.util.spec_from_file_location(self.example, self.path)
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module


WORKLOADS = {
    "minilm": Workload(
        "text_embedding",
        "text",
        lambda: lines(4, 30),
        True,
        ("sentence_transformers_onnx", "sentence_transformers_openvino", "torch_compile"),
        lambda: gated_embeddings(lines(3, 32)),
    ),
    "resnet": Workload(
        "image_classification",
        "image",
        pictures,
        False,
        ("torch_compile",),
        lambda: gated_photos(photos()) if photos() else None,
    ),
    "distilgpt2": Workload("text_generation", "prompt", lambda: lines(4, 12), True),
}


def build(model: Path, folder: Path, *flags: str) -> Path:
    """The repository; its report is beside it."""
    subprocess.run([*COMMAND, "build", model, "--out", folder / "repo", *flags], check=True, stdout=sys.stderr)
    return folder / "repo"


def build_variant(model: Path, addition: str, folder: Path, name: str, *flags: str) -> Path:
    """Builds a model with more source appended, as the entry `name` of the folder's repository."""
    variant = folder / f"{name}.py"
    variant.write_text(f"{model.read_text()}\n{addition}\n")
    return build(variant, folder, f"--name={name}", *flags)


def with_an_empty_cache(folder: Path) -> dict[str, str]:
    """Returns an environment in which a build finds no earlier build's work, but need download nothing."""
    wheels = folder / "aitune-triton" / "wheels"
    for made in (wheels.parent, cache_folder() / "wheels"):
        made.mkdir(parents=True, exist_ok=True)
    wheels.symlink_to(cache_folder() / "wheels")
    return os.environ | {"XDG_CACHE_HOME": str(folder), "HF_HOME": HF_HOME}
