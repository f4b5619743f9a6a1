"""A worker's real scheduler, threads and isolation in this process, with a plain function as the graph."""

import contextlib
import contextvars
import functools
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.runtime.specs import Field, Interface, Kind
from aitune_triton.runtime.threads import follow_threads
from aitune_triton.runtime.values.board import Board
from aitune_triton.runtime.values.messages import CANCELLED, Failure, Request
from aitune_triton.runtime.worker.glue import Glue
from aitune_triton.runtime.worker.isolation import Isolation
from aitune_triton.runtime.worker.sequences import Sequences
from aitune_triton.runtime.worker.tally import Tally
from aitune_triton.runtime.worker.turns import Turns
from aitune_triton.runtime.worker.usual_state import take_snapshot

SLOTS = 64


class Doubling:
    """A graph that doubles its rows, and notes how many each call had."""

    def __init__(self):
        self.rows, self.rows_in_lanes = [], []

    def __call__(self, feed):
        self.rows.append(len(feed["x"]))
        if (feed["x"] < 0).any():
            raise ValueError("negative")
        return {"y": feed["x"] * 2}

    def choose(self, feeds):
        return list(range(len(feeds))), False

    def fits_a_lane(self, feeds):
        return True

    def run(self, feeds, is_in_a_lane):
        self.rows_in_lanes += [len(feeds)] * is_in_a_lane
        doubled = self({"x": torch.cat([feed["x"] for feed in feeds])})["y"]
        return [{"y": part} for part in doubled.split([len(feed["x"]) for feed in feeds])]

    def observe(self, feeds, started_at, is_in_a_lane):
        pass


class Worker:
    """Each request is one text, `word`, and each answer is one too. It stands where the relay would."""

    def __init__(self, model, steps, time_limit, max_in_flight, batch_requests, cores=1, **interface):
        self.tally, self.graph, self.board = Tally(), Doubling(), Board.create(SLOTS)
        self.is_to_be_replaced = threading.Event()
        self.turns = Turns(self, self.board, time_limit)
        self.responses, self._answers = {}, {}
        fields = (Field(name, "bytes", (-1,), kind=Kind.TEXT_ROWS) for name in ("word", "output"))
        inputs, outputs = ((field,) for field in fields)
        interface = Interface(inputs, {"word": (("leaf", "word"),)}, outputs, max_batch_size=8, **interface)
        pipeline = Pipeline(model, steps)
        usual = take_snapshot(pipeline, Path("/nowhere"), written=())
        self.sequences = (
            Sequences(pipeline, usual, self.tally, self.turns.raise_if_stopped) if interface.has_sequences else None
        )
        pipeline.seed_own_generators = usual.seed_generators
        glue = Glue(pipeline, interface, self.turns.send_response, batch_requests, self.sequences)
        self.turns.open(glue, Isolation(usual), max_in_flight, batch_requests, cores=cores)

    def double(self, x):
        """Calls the graph, as a tuned module does."""

        def prepare(call):
            call.grouping = self.graph

        return self.turns.call(self.graph, {"x": torch.as_tensor(x).reshape(-1)}, prepare)["y"]

    def send(self, word, step=None, **parameters):
        slot = next(slot for slot in range(SLOTS) if slot not in self._answers)
        answer = self._answers[slot] = Future()
        answer.slot, answer.responses = slot, queue.SimpleQueue()
        self.turns.submit(Request({"word": np.array([[word.encode()]], object)}, parameters, slot, sequence=step))
        return answer

    def ask(self, *words):
        """Sends requests that are all in flight together. Returns each one's text, or its failure."""
        with self.paused():
            answers = [self.send(word) for word in words]
        return [answer.result(60) for answer in answers]

    @contextlib.contextmanager
    def paused(self):
        """Holds the turn, so that the requests which are sent meanwhile all wait."""
        scheduler = self.turns._scheduler
        while True:
            with self.turns._lock:
                if scheduler.running is None:
                    scheduler.running = self
                    break
        yield
        scheduler.running = None
        self.turns.tick()

    def answer(self, slot, outcome):
        is_error = isinstance(outcome, BaseException)
        text = Failure.of(outcome) if is_error else outcome["output"].item().decode() if outcome else None
        self._answers.pop(slot).set_result(text)

    def send_response(self, slot, response):
        self._answers[slot].responses.put(response["output"].item().decode())

    def ask_for_replacement(self):
        self.is_to_be_replaced.set()


_workers = []


def double(x):
    return _workers[0].double(x)


def cancel(slot):
    _workers[0].turns.cancel(slot, CANCELLED)


def checkpoint():
    _workers[0].turns.pass_turn()


@contextlib.contextmanager
def working(run, model=None, time_limit=60, max_in_flight=8, batch_requests=False, start_sequence=None, **interface):
    steps = {"run": run} | ({"start_sequence": start_sequence} if start_sequence else {})
    interface["has_sequences"] = bool(start_sequence)
    main_thread = ThreadPoolExecutor(1)  # As in a real worker, the thread that loads is the one that serves.
    load = functools.partial(Worker, model, steps, time_limit, max_in_flight, batch_requests, **interface)
    worker = main_thread.submit(contextvars.copy_context().run, load).result()
    _workers[:], is_over = [worker], threading.Event()
    stop_following = follow_threads()

    def keep_time():
        while not is_over.wait(0.01):
            worker.turns.tick()

    main_thread.submit(worker.turns.serve)
    threading.Thread(target=keep_time, daemon=True).start()
    try:
        yield worker
    finally:
        is_over.set()
        worker.turns.close()
        main_thread.shutdown(wait=False)
        stop_following()
