"""Takes the place of a module's `forward`."""

import copy
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..values.calls import Binder
from ..values.discovery import Opaque
from ..values.signatures import signature_of


class ForwardStandIn(Opaque):
    """Replaces `forward` on the module, not the module in its parent, so aliases and other methods keep working.

    It passes for the method that it replaces: libraries read `__func__`, `__self__` and the signature, and a copy or
    a pickle of the module gets the method itself.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.original: Callable[..., Any] = module.forward
        self.binder = Binder(signature_of(self.original))
        self.was_own_attribute = "forward" in vars(module)
        self.__wrapped__, self.__doc__ = self.original, self.original.__doc__
        self.__module__ = getattr(self.original, "__module__", None) or self.__module__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        if self.was_own_attribute:
            vars(self.module)["forward"] = self.original
        else:
            vars(self.module).pop("forward", None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` and `inspect.ismethod` ask when the real class does not match."""
        return types.MethodType if inspect.ismethod(self.original) else type(self)

    def __getattr__(self, name: str) -> Any:
        if "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self.original == other

    def __hash__(self) -> int:
        return hash(self.original)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.original, memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Unpickles as the original, and needs no code of ours to do so.
        return (operator.getitem, ([self.original], 0))


@contextmanager
def installed(stand_ins: Sequence[ForwardStandIn]) -> Iterator[None]:
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stand_in.install()
            stack.callback(stand_in.remove)
        yield
