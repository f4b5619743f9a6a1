"""Stands in for a module's `forward`, and sends each call to a graph that was proven for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..specs import Contract, Node
from ..state.frozen import CHANGED_STATE, FrozenState
from ..values.calls import flatten_call, unread_arguments
from ..values.class_names import ClassTable
from ..values.refusal import RefusedError
from ..values.tree import NotFlattenableError
from .guard import Guard, Runner, Sizes, UnprovenError, sizes_of
from .stand_in import ForwardStandIn

Route = tuple[Contract, Runner]

_OTHER_STRUCTURE = "no graph takes arguments of this structure"


def unusual_mode(device: str) -> str | None:
    """Says why a graph cannot stand for a module in the caller's present mode, or returns None."""
    if torch.is_autocast_enabled(device):
        return "it is called under autocast"
    return "it is called with gradients enabled" if torch.is_grad_enabled() else None


class Proxy(ForwardStandIn):
    """Takes the place of a module's `forward`, and answers from a graph.

    Any call that no graph may answer runs in PyTorch, and `on_fallback` is told why.
    """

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
        self._device = "cuda" if any(parameter.is_cuda for parameter in module.parameters()) else "cpu"
        states = {reads: FrozenState(module, reads) for reads in {contract.reads for contract, _ in routes}}
        self._routes: dict[Node, list[tuple[Guard, FrozenState, Runner]]] = {}
        for contract, runner in routes:
            self._routes.setdefault(contract.signature, []).append((Guard(contract), states[contract.reads], runner))
        self._names = {tuple(name for name, _ in signature[0]) for signature in self._routes}
        self._unread = {argument for signature in self._routes for argument in unread_arguments(signature)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before_call()
        try:
            with torch._C.DisableTorchFunction():  # A mode that watches the user's code would slow ours too.
                return self.through_graph(self.binder.canonical(args, kwargs))
        except (UnprovenError, NotFlattenableError) as reason:
            self._on_fallback(str(reason))
        return self.original(*args, **kwargs)

    def close(self) -> None:
        """Lets go of the graphs. A library may keep this object for good, as the key of a cache."""
        self._routes.clear()

    def through_graph(self, arguments: Mapping[str, Any]) -> Any:
        """Answers a call with a graph, or raises `UnprovenError` with the reason why none may."""
        if reason := unusual_mode(self._device):
            raise UnprovenError(reason)
        if tuple(arguments) not in self._names:  # Known before any of them is taken apart.
            raise UnprovenError(_OTHER_STRUCTURE)
        call = flatten_call(arguments, self._classes, self._unread)
        guard, runner = self._route_for(call.signature, sizes_of(call.parts))
        feed = guard.feed_of_taken(call.parts)
        try:
            outputs = runner(feed)
        except RefusedError:
            raise
        except Exception as error:
            if guard.is_within_proven(call.parts):
                raise
            # Past the model's own limit, or out of memory: PyTorch gives the answer or the error that counts.
            raise UnprovenError(f"the graph failed at a size that the build did not reach: {error}") from error
        return guard.finish(call.parts, outputs)

    def _route_for(self, signature: Node, sizes: Sizes) -> tuple[Guard, Runner]:
        """Finds a graph that takes these sizes, and that was traced in the module's present state."""
        if not (routes := self._routes.get(signature)):
            raise UnprovenError(_OTHER_STRUCTURE)
        fitting = [route for route in routes if route[0].takes(sizes)]
        if not fitting:
            raise UnprovenError(routes[0][0].why_not_taken(sizes))
        for guard, state, runner in fitting:
            if not state.has_changed():
                if state is not fitting[0][1]:
                    # The next call is likely to find this state too, and each look at another takes time.
                    self._routes[signature] = sorted(routes, key=lambda route: route[1] is not state)
                return guard, runner
        raise UnprovenError(CHANGED_STATE)
