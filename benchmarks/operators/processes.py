"""Tries subjects in child processes, as some values make PyTorch or a backend end the process, or spoil its GPU."""

import contextlib
import multiprocessing
import queue
import resource
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import torch

from aitune_triton.runtime.graphs.gpu_settings import require_working_gpu

from .path import Exported
from .trial import Result, try_subject

_SECONDS_A_SUBJECT = 120
_SECONDS_TO_END = 5
_MAX_MEMORY = 4 << 30
_MEMORY_FOR_CUDA = 8 << 30

# Not plain forks: to list the subjects starts CUDA, which a fork cannot use.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Setting:
    """Where the graphs run, and what draws the values."""

    backend: str
    device: str
    seed: int


def every_subject():
    """Returns them by title."""
    from .patterns import pattern_subjects
    from .subjects import database_subjects

    return {subject.title: subject for subject in (*pattern_subjects(), *database_subjects())}


def try_in_processes(titles, setting, workers):
    """Yields the result of each subject, as they come."""
    children, idle = [_Child(setting) for _ in range(workers)], queue.SimpleQueue()
    for child in children:
        idle.put(child)

    def try_one(title):
        child = idle.get()
        try:
            return child.try_subject(title)
        finally:
            idle.put(child)

    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(try_one, title) for title in titles]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        for child in children:
            child.stop()


class _Child:
    """A process that tries one subject after another. It starts on demand, and so again after it has ended."""

    def __init__(self, setting):
        self._setting, self._process, self._pipe = setting, None, None

    def try_subject(self, title):
        if self._process is None:
            self._pipe, theirs = _context.Pipe()
            self._process = _context.Process(target=_work, args=(self._setting, theirs), daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send(title)
        with contextlib.suppress(EOFError, ConnectionError):
            if self._pipe.poll(_SECONDS_A_SUBJECT):
                return self._pipe.recv()
        return Result(title, wrong=[f"its process ended with {self.stop()}"])

    def stop(self):
        """Returns the exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        process.join(_SECONDS_TO_END)
        process.kill()
        process.join()
        return process.exitcode


def _work(setting, pipe):
    # Some values are sizes, and PyTorch is to raise on those that are huge.
    limit = _MAX_MEMORY + (0 if setting.device == "cpu" else _MEMORY_FOR_CUDA)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    torch.set_num_threads(1)
    Exported.backend, Exported.device = setting.backend, setting.device
    subjects = every_subject()
    with contextlib.suppress(EOFError):
        while True:
            result = try_subject(subjects[pipe.recv()], setting.seed)
            require_working_gpu()
            pipe.send(result)
