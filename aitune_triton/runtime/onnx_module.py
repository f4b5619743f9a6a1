"""An ONNX file as a PyTorch module."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .graphs.guard import Tensors
from .graphs.onnx_runner import OnnxRunner
from .specs import Port
from .values.discovery import Opaque
from .values.dtypes import dtype_name
from .values.onnx_graphs import all_graphs


class _Loaded(Opaque):
    """What changes while the module is used. It is not the module's state, and is never saved."""

    def __init__(self) -> None:
        self.runner: OnnxRunner | None = None
        self.device: torch.device | None = None
        self.folder: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (_Loaded, ())


class OnnxModule(torch.nn.Module):
    """Runs an ONNX file on tensors given by position or by name, and returns its outputs by name.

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
        self._weight_files = sorted({name for inner in all_graphs(graph) for name in _external_files(inner)})
        self._packed: dict[str, torch.Tensor] | None = None
        self._loaded = _Loaded()

    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> dict[str, torch.Tensor]:
        feed = self._bind(*inputs, **named)
        device = next((tensor.device for tensor in feed.values() if tensor.is_cuda), torch.device("cpu"))
        loaded = self._loaded
        if loaded.runner is None or loaded.device != device:
            self.release()
            loaded.runner, loaded.device = OnnxRunner(self._file(), str(device)), device
        return loaded.runner(feed)

    def release(self) -> None:
        """Close the session and free its memory. The next call opens a new one."""
        self._loaded.runner = None

    def _apply(self, fn: Any, recurse: bool = True) -> "OnnxModule":
        self.release()  # `.to()`, `.cuda()` and `.cpu()` end here.
        return self

    def _bind(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Tensors:
        names = [port.name for port in self.inputs]
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            raise TypeError(
                f"{self.path.name} takes {names}, but got {len(inputs)} by position and {list(named)} by name"
            )
        feed = dict(zip(names, inputs, strict=False)) | named
        for port in self.inputs:
            given = feed[port.name]
            if not isinstance(given, torch.Tensor) or dtype_name(given.dtype) != port.dtype:
                found = dtype_name(given.dtype) if isinstance(given, torch.Tensor) else type(given).__name__
                raise TypeError(
                    f"input {port.name!r} of {self.path.name} must be a tensor of {port.dtype}, not {found}"
                )
        return feed

    def _file(self) -> Path:
        if self._packed is None:
            return self.path
        loaded = self._loaded
        if loaded.folder is None:
            loaded.folder = Path(tempfile.mkdtemp(prefix="aitune-onnx-"))
            weakref.finalize(loaded, shutil.rmtree, loaded.folder, ignore_errors=True)
            for name, content in self._packed.items():
                (loaded.folder / name).parent.mkdir(parents=True, exist_ok=True)
                content.numpy().tofile(loaded.folder / name)
        return loaded.folder / self.path.name

    def __getstate__(self) -> dict[str, Any]:
        # As tensors, which `torch.load` can map instead of reading.
        packed = self._packed or {
            name: torch.frombuffer(bytearray((self.path.parent / name).read_bytes()), dtype=torch.uint8)
            for name in (self.path.name, *self._weight_files)
        }
        return {**super().__getstate__(), "_packed": packed}  # type: ignore[no-untyped-call]


def _port(value: Any) -> Port:
    import onnx

    if not value.type.HasField("tensor_type"):
        raise ValueError(f"{value.name!r} is a sequence or a map; only tensors are supported")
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
