"""Stands in for a module's `forward`, and sends each call to a graph that was proven for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..specs import Contract, Node
from ..values.calls import flatten_call
from ..values.class_names import ClassTable
from ..values.tree import NotFlattenableError
from .guard import Guard, Runner, UnprovenError
from .module_state import FrozenState, WriteCounter
from .stand_in import ForwardStandIn

Route = tuple[Contract, Runner]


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
        self._routes: dict[Node, list[tuple[Guard, Runner]]] = {}
        for contract, runner in routes:
            self._routes.setdefault(contract.signature, []).append((Guard(contract), runner))

    def freeze(self, writes: WriteCounter | None) -> None:
        self._state = FrozenState(self.module, writes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before_call()
        try:
            with torch._C.DisableTorchFunction():  # `LoopExits` would slow each of our own operations.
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
        for guard, runner in self._routes.get(call.signature, ()):
            try:
                feed = guard.feed(call.parts)
            except UnprovenError as error:
                refusal = error
            else:
                return guard.finish(call.parts, runner(feed))
        raise refusal


def install_for_good(proxies: Sequence[Proxy], writes: WriteCounter | None = None) -> None:
    for proxy in proxies:
        proxy.install()
    for proxy in proxies:  # Only now, as each one has changed its module.
        proxy.freeze(writes)
