"""Loads an ONNX file as the whole model."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...errors import BadInputError, summarize
from ...records.user_model import UserModel
from ...runtime.graphs.guard import Tensors
from ...runtime.onnx_module import TEXT, OnnxModule
from ...runtime.pipeline import Pipeline

# The batch size, and the size of every other open axis.
_GENERATED_SIZES = ((1, 32), (2, 64))


def load_onnx_file(path: Path, inputs: Path | None) -> UserModel:
    """Loads the file, with the samples in `inputs` or else random ones, and checks that each runs."""
    try:
        module = OnnxModule(path).eval()
    except ValueError as error:
        raise BadInputError(f"{error}.") from None
    samples = list(_read(inputs, module) if inputs else _generate(module))
    for number, sample in enumerate(samples, 1):
        try:
            module(**sample)
        except Exception as error:
            advice = f"Correct {inputs}" if inputs else "Give real inputs with --inputs samples.npz"
            raise BadInputError(
                f"{path.name} does not run on sample {number} ({summarize(error)}). {advice}."
            ) from None
    notes = () if inputs else ("The samples are random numbers. Give real ones with --inputs samples.npz.",)
    return UserModel(Pipeline(module, {}), samples, notes=notes)


def _read(path: Path, module: OnnxModule) -> Iterator[dict[str, Any]]:
    """Reads the samples of an `.npz` file: one array an input, named `0/x`, `1/x` and so on if there are several."""
    names = {port.name for port in module.inputs}
    samples: dict[str, dict[str, Any]] = {}
    try:
        with np.load(path) as arrays:
            for key, array in arrays.items():
                numbered = None if key in names else re.fullmatch(r"(\d+)/(.*)", key)
                number, name = numbered.groups() if numbered else ("", key)
                samples.setdefault(number, {})[name] = (
                    _as_text(array) if array.dtype.kind in "US" else torch.from_numpy(array)
                )
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        advice = "Write it with numpy.savez, and give text as array.astype(str)"
        raise BadInputError(f"{path} is not an .npz file of numbers and text. {advice}.") from None
    yield from samples.values()


def _as_text(array: np.ndarray[Any, Any]) -> Any:
    """Returns one string a row. Text in several columns becomes one input for each."""
    text = np.char.decode(array) if array.dtype.kind == "S" else array
    if text.ndim == 2 and text.shape[1] > 1:
        return {str(place): column.tolist() for place, column in enumerate(text.T)}
    return text.reshape(len(text)).tolist() if text.ndim else text.item()


def _generate(module: OnnxModule) -> Iterator[Tensors]:
    if port := next((port for port in module.inputs if not port.dtype.startswith("float")), None):
        kind = "text" if port.dtype == TEXT else port.dtype
        raise BadInputError(
            f"Input {port.name!r} is {kind}, so its values cannot be guessed. Give --inputs samples.npz."
        )
    generator = torch.Generator().manual_seed(0)
    for rows, length in _GENERATED_SIZES:
        shapes = {
            p: [n if n > 0 else length if axis else rows for axis, n in enumerate(p.shape)] for p in module.inputs
        }
        yield {
            p.name: torch.randn(shape, generator=generator, dtype=getattr(torch, p.dtype))
            for p, shape in shapes.items()
        }
