"""The stages of PyTorch's ONNX exporter, one at a time, so that our own work can go between them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import maybe_enable_thunkify
from torch.onnx._internal.exporter import _core, _decomp, _fx_passes, _registration
from torch.onnx._internal.fx.passes import type_promotion

OPSET = 20
"""Every Triton release in `releases` loads it, and so does TensorRT 10.12."""

ASSERTION = torch.ops.aten._assert_async.msg
FOURIER_TRANSFORMS = [getattr(torch.ops.aten, f"_fft_{kind}").default for kind in ("r2c", "c2c", "c2r")]

ByOperator = Mapping[Any, Callable[..., Any]]


@functools.cache
def _stock_registry() -> Any:
    """Returns the exporter's translations, once: listing them takes longer than exporting a small module."""
    return _registration.ONNXRegistry.from_torchlib(opset_version=OPSET)


@functools.cache
def _stock_decompositions() -> ByOperator:
    translated = set(_decomp.get_onnx_implemented_overloads(_stock_registry()))
    return _decomp.create_onnx_friendly_decomposition_table(translated)


def decompose(program: Any, lowerings: Sequence[ByOperator], translations: ByOperator) -> Any:
    """Returns a program that writes nothing in place, and holds only operators that have a translation."""
    return lower(program, lowerings, {op: way for op, way in _stock_decompositions().items() if op not in translations})


def lower(program: Any, lowerings: Sequence[ByOperator], stock: ByOperator | None = None) -> Any:
    """Applies the lowerings, and returns a program that writes nothing in place."""
    table = dict(stock or {})
    running: set[Any] = set()
    for group in reversed(lowerings):
        table |= {op: _before(table.get(op), lowering, running) for op, lowering in group.items()}
    with _lazy_size_arithmetic():
        return program.run_decompositions(table)


@contextlib.contextmanager
def _lazy_size_arithmetic() -> Iterator[None]:
    """Keeps the sums by which each tensor's storage is sized out of the graph, unless a node reads them.

    The tracer would add a dozen nodes for each tensor, only to delete them later.
    """
    make = vars(FunctionalTensor)["__new__"]

    def make_lazily(*args: Any, **kwargs: Any) -> Any:
        with maybe_enable_thunkify():
            return make(*args, **kwargs)

    FunctionalTensor.__new__ = staticmethod(make_lazily)  # type: ignore[method-assign]
    try:
        yield
    finally:
        FunctionalTensor.__new__ = make  # type: ignore[method-assign]


def _before(stock: Callable[..., Any] | None, lowering: Callable[..., Any], running: set[Any]) -> Callable[..., Any]:
    """Puts a lowering in front of an earlier one, which applies where it declines or uses its own operator."""

    def lowered(*args: Any, **kwargs: Any) -> Any:
        result = NotImplemented
        if lowering not in running:
            running.add(lowering)
            try:
                result = lowering(*args, **kwargs)
            finally:
                running.remove(lowering)
        return stock(*args, **kwargs) if result is NotImplemented and stock else result

    return lowered


class _Promoter(type_promotion._TypePromotionInterpreter):
    """Takes each node's result from the trace. The exporter's own pass would compute all of them again."""

    def run_node(self, n: Node) -> Any:
        if n.op != "call_function" or not isinstance(n.meta.get("val"), torch.Tensor):
            return super().run_node(n)
        with self._set_current_node(n):
            if rule := type_promotion.get_type_promotion_rule(n, self.type_promotion_table):
                self._maybe_promote_node(n, rule)
        return n.meta["val"]


def promote_types(program: Any) -> None:
    """Inserts the casts that PyTorch makes implicitly."""
    for part in program.graph_module.modules():
        promotion = type_promotion.InsertTypePromotion(part)
        promotion.interpreter = _Promoter(part, promotion.interpreter.type_promotion_table)
        promotion.run()


def infer_new_values(graph: Graph) -> None:
    """Gives a shape and a dtype to the nodes that a rewrite added."""
    mode = detect_fake_mode([node.meta.get("val") for node in graph.find_nodes(op="placeholder")])
    assert mode is not None
    with mode, enable_python_dispatcher():
        for node in graph.nodes:
            if node.op == "call_function" and node.users and "val" not in node.meta:
                args, kwargs = map_arg((node.args, node.kwargs), lambda given: given.meta.get("val"))
                node.meta["val"] = node.target(*args, **kwargs)


def translate(program: Any, translations: ByOperator) -> ir.Model:
    registry = _registration.ONNXRegistry()
    vars(registry).update(vars(_stock_registry()))
    registry.functions = {name: list(known) for name, known in registry.functions.items()}
    for operator, translation in translations.items():
        registry.register_op(operator, translation)
    _fx_passes.remove_assertion_nodes(program.graph_module)
    model: ir.Model = _core._exported_program_to_onnx_program(program, registry=registry).model
    version_converter.convert_version(model, OPSET, fallback=True)
    return model
