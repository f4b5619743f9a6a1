"""The rules by which a native backend of Triton refuses a model.

Every emitted model is held to them, and the embedded server applies them when it loads one.
A config here is a dict, as Triton hands it to a backend.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..records.releases import Release
from ..runtime.specs import Port, Shape
from ..runtime.values.dtypes import DTYPES

Config = Mapping[str, Any]


def backend_shape(config: Config, tensor: Config) -> Shape:
    """Returns the shape that the backend sees: reshaped, and with the batch axis."""
    dims = tensor["reshape"].get("shape", ()) if "reshape" in tensor else tensor.get("dims", ())
    return ((-1,) if config.get("max_batch_size", 0) else ()) + tuple(map(int, dims))


def renamed(ports: Iterable[Port], names: Mapping[str, str]) -> tuple[Port, ...]:
    """Returns the ports under the names that a config gives them."""
    return tuple(replace(port, name=names.get(port.name, port.name)) for port in ports)


class NativeRules:
    """Checks a config by the rules that all backends share. A backend overrides where it differs."""

    needs_every_output = False
    takes_rank_0 = True

    def exchanges(self, dtype: str, release: Release | None) -> bool:
        """Tells whether the backend takes and returns tensors of this dtype."""
        return dtype in DTYPES

    def size_fits(self, declared: int, real: int, side: str) -> bool:
        """Tells whether a size in a config may stand for that size in the graph."""
        return declared == real or -1 in (declared, real)

    def why_no_batches(self, release: Release) -> str | None:
        """Says why that release cannot batch this backend's models, or returns None."""
        return None

    def config_problems(self, config: Config, profiles: int) -> Iterable[str]:
        """Lists what the backend refuses in a config, apart from its inputs and outputs."""
        return ()

    def load_problems(
        self,
        config: Config,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        profiles: int = 0,
        release: Release | None = None,
    ) -> list[str]:
        """Lists every reason for which the backend would refuse a graph with this config."""
        problems = list(self.config_problems(config, profiles))
        for side, ports in (("input", inputs), ("output", outputs)):
            listed = {tensor["name"]: tensor for tensor in config.get(side, ())}
            known = {port.name: port for port in ports}
            problems += [f"the graph has no {side} {name!r}" for name in listed if name not in known]
            if side == "input" or self.needs_every_output:
                problems += [f"the config must list {side} {name!r}" for name in known if name not in listed]
            for port in (port for port in ports if port.name in listed):
                if problem := self.port_problem(port, release) or self._mismatch(config, listed[port.name], port, side):
                    problems.append(f"{side} {port.name!r} {problem}")
        return problems

    def require_loadable(
        self, config: Config, inputs: Sequence[Port], outputs: Sequence[Port], profiles: int = 0
    ) -> None:
        """Raises `ValueError` if the backend would refuse a graph with this config."""
        if problems := self.load_problems(config, inputs, outputs, profiles):
            raise ValueError(f"the native {config['backend']} backend refuses this config: {'; '.join(problems)}")

    def port_problem(self, port: Port, release: Release | None) -> str | None:
        """Says why no config could list this port, or returns None."""
        if not self.exchanges(port.dtype, release):
            return f"is {port.dtype}, which this backend cannot exchange"
        if 0 in port.shape:
            return "has an axis of size 0, which a config cannot declare"
        return None if port.shape or self.takes_rank_0 else "has rank 0, which a config cannot declare"

    def _mismatch(self, config: Config, tensor: Config, port: Port, side: str) -> str | None:
        """Says how a tensor in a config disagrees with the graph's, or returns None."""
        shape = backend_shape(config, tensor)
        if tensor["data_type"] != DTYPES[port.dtype].config:
            return f"is {DTYPES[port.dtype].config} in the graph, but {tensor['data_type']} in the config"
        if tensor.get("optional"):
            return "cannot be optional"
        if tensor.get("allow_ragged_batch"):
            return None if port.shape == (-1,) else "is ragged, so its shape in the graph must be [-1]"
        if not port.shape:
            return None if set(shape) == {1} else "has rank 0, so it needs max_batch_size 0 and dims [1]"
        if config.get("max_batch_size", 0) and port.shape[0] != -1:
            return "must have a dynamic axis 0, as max_batch_size is above 0"
        sizes = zip(shape, port.shape, strict=False)
        if len(shape) != len(port.shape) or not all(self.size_fits(declared, real, side) for declared, real in sizes):
            return f"has shape {list(port.shape)} in the graph, but {list(shape)} in the config"
        return None
