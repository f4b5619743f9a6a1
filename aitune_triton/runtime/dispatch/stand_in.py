"""Takes the place of a module's `forward`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..values.calls import Binder
from ..values.discovery import Opaque


class ForwardStandIn(Opaque):
    """Replaces `forward` on the module, not the module in its parent, so aliases and other methods keep working."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.original: Callable[..., Any] = module.forward
        self.binder = Binder(inspect.signature(self.original))
        self._was_own_attribute = "forward" in vars(module)
        # Callers such as `generate` read the signature to decide what to pass.
        functools.update_wrapper(self, self.original, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        if self._was_own_attribute:
            vars(self.module)["forward"] = self.original
        else:
            vars(self.module).pop("forward", None)


@contextmanager
def installed(stand_ins: Sequence[ForwardStandIn]) -> Iterator[None]:
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stand_in.install()
            stack.callback(stand_in.remove)
        yield
