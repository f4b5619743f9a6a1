"""Runs each page's commands in an empty folder, on Triton's usual ports, and says which could not be run."""

import re
import shutil
import tempfile
import wave
from collections.abc import Sequence
from pathlib import Path

import click
from PIL import Image

from benchmarks.manual.reader import Command, Reader
from benchmarks.workloads import ROOT, WORK
from tests.support.docs import PAGES

_SAVE_WEIGHTS = (
    "import torch, reviews.network as n; torch.manual_seed(0); torch.save(n.make_network().state_dict(), 'weights.pt')"
)


def example(name: str) -> str:
    return (ROOT / "examples" / name / "model.py").read_text()


def bring_files(page: str, reader: Reader) -> None:
    """Makes what a page takes for granted, such as the reader's own model."""
    folder = reader.folder
    if page == "README.md":
        reader.save("model.py", example("tiny_text"))
        reader.save("embed/model.py", example("text_embedding"))
        reader.run(Command("aitune-triton build embed/model.py --name embed --out build/model_repository --no-perf"))
    elif page == "docs/gateway.md":
        reader.save("model.py", f'{example("text_embedding")}\napi = "embeddings"\n')
        reader.save("classify/model.py", example("image_classification"))
        reader.run(Command("aitune-triton build classify/model.py --name classify --out model_repository --no-perf"))
        for name in ("cat.jpg", "dog.jpg"):
            Image.effect_noise((320, 240), 50).save(folder / name)
    elif page == "docs/deployment.md":
        reader.save("model.py", example("tiny_text"))
        reader.run(Command("aitune-triton build model.py --out model_repository --no-perf"))
        reader.run(Command("aitune-triton serve model_repository"))  # In place of the container.
    elif page == "docs/how-to/ci.md":
        for side in ("old", "new"):
            reader.save(f"{side}/model.py", example("tiny_text"))
    elif page == "docs/how-to/project.md":
        reader.save("labels/en.json", '["negative", "positive"]')
        reader.save("labels/de.json", '["negativ", "positiv"]')
        reader.save("reviews/__init__.py", "")
        reader.follow(*blocks_of(ROOT / page)[1])
        reader.run(Command(f'python -c "{_SAVE_WEIGHTS}"'))
    elif page == "docs/sequences.md":
        shutil.copytree(ROOT / "examples" / "voice_activity", folder / "examples" / "voice_activity")
        with wave.open(str(folder / "speech.wav"), "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(bytes(32_000))


def blocks_of(page: Path) -> list[tuple[str, str]]:
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@click.command()
@click.argument("pages", nargs=-1)
def main(pages: Sequence[str]) -> None:
    """PAGES are paths such as docs/walkthrough.md; the default is all."""
    WORK.mkdir(parents=True, exist_ok=True)
    problems = []
    for page in pages or [str(page.relative_to(ROOT)) for page in PAGES]:
        print(page, flush=True)
        with tempfile.TemporaryDirectory(dir=WORK) as scratch, Reader(Path(scratch, "reader")) as reader:
            reader.folder.mkdir()
            bring_files(page, reader)
            for language, block in blocks_of(ROOT / page):
                reader.follow(language, block)
        print(*reader.problems, sep="\n", end="", flush=True)
        problems += reader.problems
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()
