"""Tunes a model as `build` does, and runs its glue's worker in this process. It needs neither Triton nor its client."""

import collections
import contextlib
import threading
from concurrent.futures import Future
from dataclasses import replace

from aitune_triton.api.live_object import as_user_model
from aitune_triton.backends.table import BACKENDS
from aitune_triton.backends.target import choose_target
from aitune_triton.records.options import BuildOptions, Layout, TuneOptions
from aitune_triton.runtime.graphs.gpu_settings import set_up_worker
from aitune_triton.runtime.specs import GraphModel, Role, ServedGraph, Serving
from aitune_triton.runtime.threads import follow_threads
from aitune_triton.runtime.values.board import Board
from aitune_triton.runtime.values.messages import Request
from aitune_triton.runtime.worker.assembly import assemble
from aitune_triton.runtime.worker.relay_link import RelayLink
from aitune_triton.workflow.stopwatch import Stopwatch
from aitune_triton.workflow.tuning_driver import tune_model

SLOTS = 64
SECONDS = 120


@contextlib.contextmanager
def tuned_worker(model, samples, run, folder, backend, table=BACKENDS, **options):
    """Yields a running worker with that backend's graphs, even if they are slower than PyTorch."""
    options = TuneOptions((backend,), layout=Layout.GLUE, min_share=0, **options)
    target = replace(choose_target(options, table), keeps_graphs_beside_modules=True)
    build = BuildOptions("model", folder / "repo", folder, options, perf=False, cache=False)
    with as_user_model(model, samples, {"run": run}) as user_model:
        tuned = tune_model(user_model, build, target, folder / "tuning", Stopwatch())
        user_model.pipeline.reset()
        with _running(Worker(user_model.pipeline, tuned, target, folder)) as worker:
            yield worker


def _serving(tuned, target):
    def step(file):
        runner = target.backend(file.backend).runner
        return GraphModel(file.candidate, file.inputs, file.outputs, file.max_batch_size, str(file.path), runner)

    modules = {
        module.path: tuple(
            ServedGraph(g.contract, tuple(map(step, g.files)), g.joining, g.chunking, g.lookahead)
            for g in module.graphs
        )
        for module in tuned.tuning.modules
    }
    from_files = {"source_file": None, "model_is_saved": True, "python": None}
    sizes = {"threads": 0, "graph_threads": 0, "most_in_flight": 16, "slots": SLOTS}
    return Serving(Role.GLUE, tuned.survey.interface, device=target.device, modules=modules, **from_files, **sizes)


class Worker(RelayLink):
    """Stands where the relay would."""

    def __init__(self, pipeline, tuned, target, folder):
        super().__init__(connection=None)
        self.tuning, self.warnings = tuned.tuning, []
        self._answers, self._counts = {}, collections.Counter()
        if target.device != "cpu":
            set_up_worker(target.device)  # That lasts as long as the process.
        self.turns = assemble(pipeline, _serving(tuned, target), folder, self, Board.create(SLOTS), SECONDS).turns

    def ask(self, *requests):
        """Sends requests, each a dict of arrays, all at once. Returns each one's arrays, or its error."""
        answers = [Future() for _ in requests]
        self._answers = dict(enumerate(answers))
        for slot, arrays in enumerate(requests):
            self.turns.submit(Request(arrays, {}, slot))
        return [answer.result(SECONDS) for answer in answers]

    def counted(self, metric, **labels):
        """Returns the sum, so far, of a metric's series that have these labels."""
        self._counts.update(self.tally.take())
        wanted = set(labels.items())
        return sum(count for (name, own), count in self._counts.items() if name == metric and wanted <= set(own))

    def answer(self, slot, outcome):
        self._answers[slot].set_result(outcome)

    def log_warning(self, text):
        self.warnings.append(text)


@contextlib.contextmanager
def _running(worker):
    is_over = threading.Event()
    stop_following = follow_threads()

    def keep_time():
        while not is_over.wait(0.025):
            worker.turns.tick()

    for target in (worker.turns.serve, keep_time):
        threading.Thread(target=target, daemon=True).start()
    try:
        yield worker
    finally:
        is_over.set()
        worker.turns.close()
        stop_following()
