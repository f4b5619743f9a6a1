"""Keeps a module's traces without their weights, so that another checkpoint of the same model needs no new trace.

A trace is found by the call that it was made from, the shapes of the weights and the user's code. It is used if all
else that it read, such as a library's settings, is as it was. Its graph is then proven like any other.
"""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from types import CodeType, FunctionType

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from ..export.observation import Observation
from ..export.onnx_export import Translation
from ..export.passes.non_finite import Values, rests_on_lows, roughly
from ..export.passes.value_checks import ValueChecks
from ..export.trace import Trace, reads_of
from ..host.files import is_installed_code
from ..runtime.graphs.stateful_step import entries_passed_in
from ..runtime.specs import Reads
from ..runtime.state.digest import describe_code, digest_of
from ..runtime.state.frozen import ENVIRONMENT_PREFIX
from ..runtime.state.walker import Place, Scope, walk
from .cache import BuildCache

_MAX_CONSTANT_BYTES = 32 << 20


@dataclass(frozen=True)
class KeptTrace:
    """A trace and its translation to ONNX, in which each weight is only a name."""

    trace: Trace
    why_rows_mix: str | None
    model: bytes
    notes: Sequence[str]
    state_digest: str


class TraceCache:
    """Finds or keeps the trace of one call. `call` is all that the tracer is told of it, and `eager` what it did."""

    def __init__(self, cache: BuildCache, module: torch.nn.Module, call: object, eager: Observation) -> None:
        self._cache = cache
        self._module = module
        self._eager = eager
        named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        self._weights = {name: tensor for name, tensor in named if _is_a_weight(tensor)}
        self._names = {_identity(tensor): name for name, tensor in reversed(self._weights.items())}
        self._assumed = {name: roughly(self._weights[name]) for name in self._names.values()}
        forms = [(name, self._names[_identity(w)], _identity(w)[1:]) for name, w in self._weights.items()]
        self._evidence = repr((type(module), call, forms, self._assumed, _users_code(eager.codes)))

    def find(self) -> tuple[Trace, Translation, str | None] | None:
        """Returns an earlier trace with today's weights in its translation, and why its rows mix."""
        kept: KeptTrace | None = self._cache.find_trace(self._evidence)
        if kept is None or kept.state_digest != self._state_digest(kept.trace.reads):
            return None
        model = ir.serde.deserialize_model(onnx.ModelProto.FromString(kept.model))
        for value in model.graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = TorchTensor(self._weights[str(value.const_value.location)], value.name)
        trace = replace(kept.trace, reads=reads_of(self._module, self._eager))
        return trace, Translation(model, kept.notes), kept.why_rows_mix

    def without_weights(self, trace: Trace, translation: Translation, why_rows_mix: str | None) -> KeptTrace | None:
        """Returns what to keep of a translation that is not yet optimised. None: it holds only for these weights."""
        assumed = {node: self._assumed_of(tensor) for node, tensor in trace.checks.weights.items()}
        if rests_on_lows(trace.checks.weights, assumed) or (model := self._serialised(translation.model)) is None:
            return None
        checks = ValueChecks()
        checks.messages, checks.fails_together = dict(trace.checks.messages), trace.checks.fails_together
        bare = replace(trace, program=None, checks=checks, conditions=functools.partial(list, trace.conditions()))
        return KeptTrace(bare, why_rows_mix, model, translation.notes, self._state_digest(trace.reads))

    def keep(self, kept: KeptTrace) -> None:
        self._cache.keep_trace(self._evidence, kept)

    def _name_of(self, value: object) -> str | None:
        return self._names.get(_identity(value)) if isinstance(value, torch.Tensor) and _is_a_weight(value) else None

    def _assumed_of(self, tensor: torch.Tensor) -> Values | None:
        return None if (name := self._name_of(tensor)) is None else self._assumed[name]

    def _serialised(self, model: ir.Model) -> bytes | None:
        """Returns None if a weight is in it in a form that cannot be told from a constant."""
        tensors = {value: value.const_value for value in model.graph.initializers.values() if value.const_value}
        names = {value: self._name_of(tensor.raw) for value, tensor in tensors.items()}
        constants = [value for value, name in names.items() if name is None]
        if any(str(value.name).removeprefix("model.") in self._weights for value in constants):
            return None
        if sum(tensors[value].nbytes for value in constants) > _MAX_CONSTANT_BYTES:
            return None
        try:
            for value, name in names.items():
                if name is not None:
                    dtype, shape = tensors[value].dtype, ir.Shape(tensors[value].shape.numpy())
                    value.const_value = ir.ExternalTensor(name, 0, 0, dtype, shape=shape, name=str(value.name))
            return ir.serde.serialize_model(model).SerializeToString()
        finally:
            for value, tensor in tensors.items():
                value.const_value = tensor

    def _state_digest(self, reads: Reads) -> str:
        """Digests all that a trace read, but for the values of the weights."""
        ignored = entries_passed_in(self._module)
        scope = Scope(frozenset(reads.homes), frozenset(reads.names), True, ignored=ignored, makes_cells=False)
        variables = [name.removeprefix(ENVIRONMENT_PREFIX) for name in reads.names if name[0] == ENVIRONMENT_PREFIX]
        places = list(walk([("", self._module), *((name, os.environ.get(name)) for name in variables)], scope))
        code = _users_code(place.value.__code__ for place in places if type(place.value) is FunctionType)
        places = [Place(place.path, name) if (name := self._name_of(place.value)) else place for place in places]
        return digest_of([*places, Place("code", repr(code))], reads_all_values=True)


def _is_a_weight(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_floating_point() and not (tensor.is_nested or tensor.is_meta) and tensor.numel() > 0


def _identity(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tuple(tensor.shape), tensor.stride()


def _users_code(codes: Iterable[CodeType]) -> list[str]:
    """Describes the code that is in no library, apart from where in its file it stands."""
    own = [code for code in codes if not (is_installed_code(code.co_filename) or "<frozen" in code.co_filename)]
    return sorted({repr((code.co_name, code.co_varnames, *describe_code(code))) for code in own})
