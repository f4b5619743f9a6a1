"""Simplifies an ONNX graph, with only those of ONNX Script's rules that keep its meaning.

Left out are the rules that take 1e-9 for 0 and 1.000001 for 1, that join clips whose bounds cross, and that take any
scatter over a whole axis for an overwrite. The runtimes fuse what is safe among those themselves.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants_ir
from onnxscript.rewriter import RewritePass
from onnxscript.rewriter.rules import common as rules

_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.no_op_expand_rule,
    rules.reshape_reshape_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.no_op_dynamic_scatter_nd_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.remove_optional_bias_from_conv_rule,
)
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_NEAR = 1e-4


class _FoldConstants(ir.passes.InPlacePass):
    """All but resizes, which ONNX's reference does in Python, a pixel at a time."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return fold_constants_ir(
            model, onnx_shape_inference=True, should_fold=lambda node: False if node.op_type == "Resize" else None
        )


def optimise(model: ir.Model) -> None:
    """Simplifies the model in place: inlines functions, folds constants, merges duplicates, and applies `_RULES`."""
    fold = _FoldConstants()
    ir.passes.Sequential(
        passes.InlinePass(),
        fold,
        passes.RemoveUnusedNodesPass(),
        # Layers repeat their constants and their arithmetic on sizes. The rules are slow, so they see each only once.
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        RewritePass(_RULES),
        fold,
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),  # type: ignore[no-untyped-call]
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.OutputFixPass(),
    )(model)
    _protect_near_neutral_constants(model.graph)
    passes.NameFixPass()(model)


def _protect_near_neutral_constants(graph: ir.Graph) -> None:
    """Gives rank 1 to the constants that an optimiser would mistake for 0 or 1.

    A later conversion may run the rules that were left out. They match only constants of rank 0.
    """
    for node in [node for node in graph if node.op_type in _NEUTRAL]:
        rank = len(node.outputs[0].shape or ())
        for place, value in enumerate(node.inputs):
            if value is None or value.const_value is None or len(value.const_value.shape):
                continue
            number = value.const_value.numpy()
            if rank and 0 < abs(float(number) - _NEUTRAL[node.op_type]) < _NEAR:
                name = f"{node.outputs[0].name}/constant{place}"
                vector = ir.val(name, const_value=ir.tensor(np.reshape(number, 1), name=name))
                graph.register_initializer(vector)
                node.replace_input_with(place, vector)
                if not value.uses() and value.is_initializer() and not value.is_graph_output():
                    del graph.initializers[str(value.name)]
