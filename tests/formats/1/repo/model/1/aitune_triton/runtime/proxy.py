"""Stands in for a module's `forward`, and sends each call to a graph that was proven for it."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .calls import Binder, flatten_call
from .class_names import ClassTable
from .discovery import Opaque
from .gate import Gate, Runner, UnprovenError
from .module_state import FrozenState, WriteCounter
from .specs import Contract, Node
from .tree import NotFlattenableError

Route = tuple[Contract, Runner]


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


def unusual_mode(device: str) -> str | None:
    """Why a graph cannot stand for the module in the caller's present mode."""
    if torch.is_autocast_enabled(device):
        return "it is called under autocast"
    return "it is called with gradients enabled" if torch.is_grad_enabled() else None


class Proxy(ForwardStandIn):
    def __init__(
        self,
        module: torch.nn.Module,
        routes: Sequence[Route],
        classes: ClassTable,
        on_fallback: Callable[[str], None],
        before_call: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(module)
        self._classes = classes
        self._on_fallback = on_fallback
        self._before_call = before_call
        self._state: FrozenState | None = None
        self._device = "cuda" if any(parameter.is_cuda for parameter in module.parameters()) else "cpu"
        self._routes: dict[Node, list[tuple[Gate, Runner]]] = {}
        for contract, runner in routes:
            self._routes.setdefault(contract.signature, []).append((Gate(contract), runner))

    def freeze(self, writes: WriteCounter | None) -> None:
        self._state = FrozenState(self.module, writes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before_call()
        try:
            with torch._C.DisableTorchFunction():  # `Votes` would slow each of our own operations.
                return self.through_graph(self.binder.canonical(args, kwargs))
        except (UnprovenError, NotFlattenableError) as reason:
            self._on_fallback(str(reason))
        return self.original(*args, **kwargs)

    def through_graph(self, arguments: Mapping[str, Any]) -> Any:
        if reason := unusual_mode(self._device):
            raise UnprovenError(reason)
        if self._state is not None and self._state.has_changed():
            raise UnprovenError("its attributes or weights have changed since it was tuned")
        call = flatten_call(arguments, self._classes)
        refusal = UnprovenError("no graph takes arguments of this structure")
        for gate, runner in self._routes.get(call.signature, ()):
            try:
                feed = gate.feed(call.parts)
            except UnprovenError as error:
                refusal = error
            else:
                return gate.finish(call.parts, runner(feed))
        raise refusal


def install_for_good(proxies: Sequence[Proxy], writes: WriteCounter | None = None) -> None:
    for proxy in proxies:
        proxy.install()
    for proxy in proxies:  # Only now, as each one has changed its module.
        proxy.freeze(writes)
