"""Gives each request its own version of what requests share: the model, the user's globals and the random generators.

When the turn passes to another request, whatever differs from the usual state is taken out and kept. When a request
ends, it is undone.
"""

import random

import numpy as np
import torch

from ..graphs.guard import Tensors
from ..state.snapshot import Changes, Snapshot, put_back, set_aside


class RandomState:
    """The state of the global random generators, when this is made."""

    def __init__(self) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)


class Isolation:
    """Keeps the versions of the tasks that wait. `usual` is the state in which every request starts."""

    def __init__(self, usual: Snapshot) -> None:
        self.occupant: object | None = None
        """The task whose version is in place."""
        self._usual = usual
        self._waiting: dict[object, tuple[Changes, RandomState]] = {}

    def switch_to(self, task: object) -> bool:
        """Puts a task's version in place. Does nothing, and returns False, if the last one cannot be set aside."""
        if task is self.occupant:
            return True
        if self.occupant is not None:
            cells = self._usual.changed_cells()
            if not all(cell.can_be_set_aside() for cell in cells):
                return False
            self._waiting[self.occupant] = set_aside(cells), RandomState()
        if task in self._waiting:
            changes, random_state = self._waiting.pop(task)
            put_back(changes)
            random_state.restore()
        self.occupant = task
        return True

    def leave(self) -> bool:
        """Undoes the changes of the task that has ended. Returns False if one of them cannot be undone."""
        cells = self._usual.changed_cells()
        if not all(cell.can_be_restored() for cell in cells):
            return False
        for cell in cells:
            cell.restore()
        self.occupant = None
        return True

    def with_own_memory(self, feed: Tensors) -> Tensors:
        """Copies the inputs of a graph that are part of the shared state, which may change while the call waits."""
        shared = {name: tensor.clone() for name, tensor in feed.items() if self._usual.restores_memory_of(tensor)}
        return feed | shared
