"""What has to be in place while PyTorch's exporters run, and their failures as one line each."""

import builtins
import contextlib
import gc
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import AttemptFailedError, is_our_fault, summarize
from ..host.files import is_installed_code
from . import torch_compat
from .torch_compat.recurrent_layers import recurrent_layers_by_shape

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def exporting(module: torch.nn.Module) -> Iterator[None]:
    """Sets PyTorch up to export `module` within the block, and turns an exporter's error into `AttemptFailedError`.

    An `OSError` and a fault of our own pass through as they are.
    """
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(_rare_garbage_collection())
            stack.enter_context(torch_compat.sizes_may_be_one())
            stack.enter_context(_symbolic_len(module))
            stack.enter_context(_plain_attention_flags())
            if any(isinstance(member, torch.nn.RNNBase) for member in module.modules()):
                stack.enter_context(recurrent_layers_by_shape())
            if not logger.isEnabledFor(logging.DEBUG):
                stack.enter_context(_quiet())
            yield
    except (AttemptFailedError, OSError):
        raise
    except Exception as error:
        if is_our_fault(error):
            raise
        logger.debug("the export failed", exc_info=True)
        raise AttemptFailedError(_explain(error)) from error


@contextlib.contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Makes garbage collection rare within the block.

    Tracing makes millions of small objects, and each full collection walks all of PyTorch's and the model's.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 50)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def _symbolic_len(module: torch.nn.Module) -> Iterator[None]:
    """Makes `len(tensor)` symbolic in the module's code.

    The built-in `len(tensor)` must return an int, which would fix the batch size.
    """

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else builtins.len(value)

    forwards = [getattr(member.forward, "__wrapped__", member.forward) for member in module.modules()]
    homes = {getattr(getattr(forward, "func", forward), "__module__", "") or "" for forward in forwards}
    spaces = [
        vars(sys.modules[home])
        for home in homes
        if home in sys.modules and not home.startswith(("torch.", "aitune_triton."))
    ]
    spaces = [space for space in spaces if "len" not in space]
    for space in spaces:
        space["len"] = length
    try:
        yield
    finally:
        for space in spaces:
            del space["len"]


@contextlib.contextmanager
def _plain_attention_flags() -> Iterator[None]:
    """Lets attention take a flag such as `is_causal=length > 1`. Its value becomes a condition of the trace."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def plain(value: Any) -> Any:
        return bool(value) if isinstance(value, torch.SymBool) else value

    def attention(*args: Any, **kwargs: Any) -> Any:
        return attend(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})

    torch.nn.functional.scaled_dot_product_attention = attention
    try:
        yield
    finally:
        torch.nn.functional.scaled_dot_product_attention = attend


def _explain(error: BaseException) -> str:
    """Returns an exporter's error as one line, with the place in the model's code where it arose, if that is known."""
    frames: list[traceback.FrameSummary] = []
    cause: BaseException | None = error
    while cause is not None:
        frames += traceback.extract_tb(cause.__traceback__)
        cause = cause.__cause__
    frames = [frame for frame in frames if not frame.filename.startswith("<")]
    own = [frame for frame in frames if not is_installed_code(frame.filename)]
    outside = [
        frame for frame in frames if not {"torch", "aitune_triton", "contextlib.py"} & set(Path(frame.filename).parts)
    ]
    summary = summarize(error)
    if "GuardOnDataDependentSymNode" in summary or "DataDependentOutputException" in summary:
        summary = "the code depends on the values in a tensor"
    elif ".numpy()" in summary:
        summary = "the code leaves PyTorch for NumPy"
    if not (frame := next(reversed(own or outside), None)):
        return summary
    return f"{summary} ({Path(frame.filename).name}, line {frame.lineno}: {frame.line})"
