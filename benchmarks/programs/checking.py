"""Builds one program with the real command, and sends its unseen requests to the server that the build starts.

A second server would double the cost. The one that validates a build serves the very files that are then published.
"""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from tritonclient.utils import InferenceServerException

from aitune_triton.backends.precisions import tolerance_for
from aitune_triton.checks.comparison import compare
from aitune_triton.cli import main
from aitune_triton.records.options import PYTORCH
from aitune_triton.tuning import module_tuner
from aitune_triton.tuning.race import rank
from aitune_triton.workflow import live_run
from tests.support.clients import counted

from .generator import program

_SECONDS, _CLIENTS = 900, 8
_REFUSAL = "StatusCode.INVALID_ARGUMENT"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.support.warm_start"])


@dataclasses.dataclass
class Verdict:
    """What became of one program."""

    seed: int
    flags: list[str]
    answered: int = 0
    refused: int = 0
    """Requests that PyTorch answers, and that were refused with a reason."""
    faults: list[str] = dataclasses.field(default_factory=list)
    layout: str = ""
    graphs: int = 0
    batched: int = 0
    """Calls of graphs that a glue made for several requests at once."""


def flags_of(seed):
    """Even seeds force ONNX Runtime, every other one of them in a glue, which pads. Odd ones let the build choose."""
    forced = {0: ["--backend=onnxruntime"], 2: ["--backend=onnxruntime", "--layout=glue"]}.get(seed % 4, [])
    return ["--device=cpu", "--min-share=0", "--no-perf", "--no-cache", *forced]


def check_program(seed, source=None):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.py").write_text(source or program(seed))
        child = _context.Process(target=_build, args=(seed, folder, dict(os.environ)))
        child.start()
        child.join(_SECONDS)
        child.kill()
        child.join()
        found = folder / "verdict.json"
        verdict = Verdict(**json.loads(found.read_text())) if found.exists() else Verdict(seed, flags_of(seed))
        if child.exitcode or not found.exists():
            verdict.faults.append(f"the build ended with {child.exitcode}: {(folder / 'log').read_text()[-700:]}")
        else:
            report = json.loads((folder / "report.json").read_text())
            verdict.layout, verdict.graphs = report["layout"], sum(map(len, report["graph_sizes"].values()))
        return verdict


def _build(seed, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    sys.dont_write_bytecode = True
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    pairs, check_answers = _with_answers(folder / "model.py"), live_run.check_answers

    servers, running_server = [], live_run.running_server

    @contextlib.contextmanager
    def noting_the_server(*args, **kwargs):
        with running_server(*args, **kwargs) as server:
            servers.append(server)
            yield server

    def check_more(entry, *args, **kwargs):
        validation = check_answers(entry, *args, **kwargs)
        verdict = _ask(entry, pairs, Verdict(seed, flags_of(seed)))
        verdict.batched = round(counted(servers[-1].metrics_url, "aitune_merged_calls_total"))
        (folder / "verdict.json").write_text(json.dumps(dataclasses.asdict(verdict)))
        return validation

    ranking = _with_pytorch_last if seed % 4 == 1 else rank
    patches = mock.patch.multiple(live_run, check_answers=check_more, running_server=noting_the_server)
    with patches, mock.patch.object(module_tuner, "rank", ranking):
        main(["build", "model.py", "--out", "repo", *flags_of(seed)], prog_name="aitune-triton")


def _with_pytorch_last(costs):
    """Programs this small rarely beat PyTorch, so their graphs would never run in the glue's own process."""
    return sorted(rank(costs), key=lambda name: name == PYTORCH)


def _with_answers(path):
    """Each request with the answer of a model that nothing else has touched; None where that raises."""
    names = runpy.run_path(str(path))
    model, pairs = names["load_model"](), []
    for call in names["requests"]():
        request = {name: tensor.numpy().copy() for name, tensor in call.items()}
        try:
            with torch.no_grad():
                pairs.append((request, {name: tensor.numpy() for name, tensor in model(**call).items()}))
        except (RuntimeError, IndexError):
            pairs.append((request, None))
    return pairs


def _ask(entry, pairs, verdict):
    with entry.connect() as client:

        def send(place):
            try:
                return entry.send(client, pairs[place][0])
            except InferenceServerException as error:
                return error

        places, answered_alone = range(len(pairs)), set()
        # In their own order, neighbours often have one size. Shuffled, they differ in rows, length and values.
        unlike = random.Random(verdict.seed).sample([*places] * 4, 4 * len(places))
        ways = [
            ("alone", places, 1),
            ("among others", [*places] * 2, _CLIENTS),
            ("among unlike ones", unlike, _CLIENTS),
        ]
        for how, order, clients in ways:
            with ThreadPoolExecutor(clients) as pool:
                for place, answer in zip(order, pool.map(send, order), strict=True):
                    expected = pairs[place][1]
                    if fault := fault_in(answer, expected, place in answered_alone):
                        verdict.faults.append(f"request {place}, {how}: {fault}")
                    elif isinstance(answer, dict):
                        verdict.answered += 1
                        answered_alone.add(place)
                    elif expected is not None:
                        verdict.refused += 1
    return verdict


def fault_in(answer, expected, was_answered):
    if isinstance(answer, dict):
        if expected is None:
            return "it is answered, but PyTorch raises"
        unwired = {
            n: a[..., 0] if n in expected and a.shape == (*expected[n].shape, 1) else a for n, a in answer.items()
        }
        return compare(expected, unwired, tolerance_for([])).problem
    if was_answered:
        return f"it fails only among others: {answer.message()}"
    return None if expected is None or answer.status() == _REFUSAL else f"a crash: {answer.message()}"
