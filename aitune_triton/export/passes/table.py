"""The rewrites that make a trace mean in ONNX what it means in PyTorch, in the order that they run."""

from collections.abc import Callable

from torch.fx import Graph

from .attention import rewrite_attention
from .integers import keep_integers_exact
from .value_checks import ValueChecks

Rewrite = Callable[[Graph, ValueChecks], None]

REWRITES: tuple[Rewrite, ...] = (rewrite_attention, keep_integers_exact)
