"""An ONNX file as a PyTorch module."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .graphs.onnx_runner import OnnxRunner
from .graphs.onnx_session import open_session
from .specs import Port
from .values.discovery import Opaque
from .values.dtypes import dtype_name
from .values.onnx_graphs import all_graphs

TEXT = "bytes"
"""The dtype of a port that holds strings."""

OBJECTS = "objects"
"""The dtype of an output that is a sequence or a map, such as the probabilities of scikit-learn's classifiers."""


class _Loaded(Opaque):
    """What changes while the module is used. It is not the module's state, and is never saved."""

    def __init__(self) -> None:
        self.runner: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        self.device: torch.device | None = None
        self.folder: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (_Loaded, ())


class OnnxModule(torch.nn.Module):
    """Runs an ONNX file on tensors given by position or by name, and returns its outputs by name.

    Text is a list with one string a row, and a sequence of maps is a list of dicts.
    The session opens on the first call, on the device of the inputs. A pickle or a copy holds the file itself.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import onnx  # A server only unpickles this class, and needs no onnx.

        super().__init__()
        self.path = Path(path).absolute()
        try:
            graph = onnx.load(self.path, load_external_data=False).graph
        except OSError:
            raise
        except Exception as error:
            raise ValueError(f"{self.path} is not an ONNX file: {error}") from None
        if not graph.output:
            raise ValueError(f"{self.path} holds no ONNX graph")
        weights = {tensor.name for tensor in graph.initializer}
        self.inputs = tuple(_port(value) for value in graph.input if value.name not in weights)
        self.outputs = tuple(map(_port, graph.output))
        if port := next((port for port in self.inputs if port.dtype == OBJECTS), None):
            raise ValueError(f"input {port.name!r} is a sequence or a map; convert the model with tensors as inputs")
        self._weight_files = sorted({name for inner in all_graphs(graph) for name in _external_files(inner)})
        if missing := [name for name in self._weight_files if not (self.path.parent / name).is_file()]:
            raise ValueError(f"{self.path.name} keeps its weights in {missing[0]!r}, which is not beside it")
        self._packed: dict[str, torch.Tensor] | None = None
        self._loaded = _Loaded()

    @property
    def has_only_tensors(self) -> bool:
        return not any(port.dtype in (TEXT, OBJECTS) for port in (*self.inputs, *self.outputs))

    def forward(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        feed = self._bind(*inputs, **named)
        tensors = [value for value in feed.values() if isinstance(value, torch.Tensor)]
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        loaded = self._loaded
        if loaded.runner is None or loaded.device != device:
            self.release()
            file = self._file()
            loaded.runner = OnnxRunner(file, str(device)) if self.has_only_tensors else _TextRunner(file, device)
            loaded.device = device
        return loaded.runner(feed)

    def release(self) -> None:
        """Closes the session and frees its memory. The next call opens a new one."""
        self._loaded.runner = None

    def _apply(self, fn: Any, recurse: bool = True) -> "OnnxModule":
        self.release()  # `.to()`, `.cuda()` and `.cpu()` end here.
        return self

    def _bind(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        names = [port.name for port in self.inputs]
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            raise TypeError(
                f"{self.path.name} takes {names}, but got {len(inputs)} by position and {list(named)} by name"
            )
        feed = dict(zip(names, inputs, strict=False)) | named
        for port in self.inputs:
            given = feed[port.name]
            if port.dtype == TEXT:
                feed[port.name] = _text_array(given, port)
            elif not isinstance(given, torch.Tensor) or dtype_name(given.dtype) != port.dtype:
                found = dtype_name(given.dtype) if isinstance(given, torch.Tensor) else type(given).__name__
                raise TypeError(
                    f"input {port.name!r} of {self.path.name} must be a tensor of {port.dtype}, not {found}"
                )
        return feed

    def _file(self) -> Path:
        """Returns the path of the graph, with its weights beside it as plain files. ONNX refuses links to them."""
        loaded, names = self._loaded, (self.path.name, *self._weight_files)
        if loaded.folder is None:
            if self._packed is None and not (self._weight_files and _has_links(self.path.parent, names)):
                return self.path
            folder = Path(tempfile.mkdtemp(prefix="aitune-onnx-"))
            weakref.finalize(loaded, shutil.rmtree, folder, ignore_errors=True)
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if self._packed is None:
                    shutil.copyfile(self.path.parent / name, folder / name)
                else:
                    self._packed[name].numpy().tofile(folder / name)
            loaded.folder = folder
        return loaded.folder / self.path.name

    def __getstate__(self) -> dict[str, Any]:
        # As tensors, which `torch.load` can map instead of reading.
        packed = self._packed or {
            name: torch.frombuffer(bytearray((self.path.parent / name).read_bytes()), dtype=torch.uint8)
            for name in (self.path.name, *self._weight_files)
        }
        return {**super().__getstate__(), "_packed": packed}  # type: ignore[no-untyped-call]


class _TextRunner:
    """Runs a file that takes or gives more than tensors. Its operators for those exist only on the CPU."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._session = open_session(path)
        self._names = [output.name for output in self._session.get_outputs()]
        self._device = device

    def __call__(self, feed: dict[str, Any]) -> dict[str, Any]:
        arrays = {name: v.numpy(force=True) if isinstance(v, torch.Tensor) else v for name, v in feed.items()}
        return dict(zip(self._names, map(self._as_result, self._session.run(self._names, arrays)), strict=True))

    def _as_result(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._as_result(item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype != object:
            return torch.from_numpy(value).to(self._device)
        return (value[:, 0] if value.shape[1:] == (1,) else value).tolist()


def _text_array(given: Any, port: Port) -> np.ndarray[Any, Any]:
    """Takes strings as a list, as nested lists or an array, or as a dict with a list for each column."""
    array = np.array(list(given.values()), dtype=object).T if isinstance(given, Mapping) else np.asarray(given, object)
    if not all(isinstance(item, str) for item in array.flat):
        raise TypeError(f"input {port.name!r} must be text: a list with one string a row")
    return array.reshape(array.shape + (1,) * (len(port.shape) - array.ndim))


def _has_links(folder: Path, names: tuple[str, ...]) -> bool:
    real = folder.resolve()
    return any((real / name).resolve() != real / name or (real / name).stat().st_nlink > 1 for name in names)


def _port(value: Any) -> Port:
    import onnx

    if not value.type.HasField("tensor_type"):
        return Port(value.name, OBJECTS, (-1,))
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor.shape.dim)
    return Port(value.name, dtype_name(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape)


def _external_files(graph: Any) -> Iterator[str]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        for location in (entry.value for entry in tensor.external_data if entry.key == "location"):
            if Path(location).is_absolute() or ".." in Path(location).parts:
                raise ValueError(f"the weights {location!r} must be in the graph's own folder")
            yield location
