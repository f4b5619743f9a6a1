"""Builds one candidate from an export, and proves it on the recorded calls."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ..backends.base import Job
from ..backends.graph_store import STORE_FOLDER, size_with_weights
from ..backends.precisions import tolerance_for
from ..backends.target import Candidate, Target
from ..checks.comparison import compare
from ..checks.row_independence import why_rows_depend
from ..errors import AttemptFailedError, DisagreementError, NotRunError
from ..export.sources import Piece
from ..host.child import run_in_child
from ..records.capture import RecordedCall
from ..records.tolerance import Tolerance
from ..records.tuning import GraphFile, TunedGraph
from ..runtime.graphs.cache_outputs import cache_outputs_of
from ..runtime.graphs.guard import Guard, Runner, Tensors, UnprovenError, chain, graph_inputs
from ..runtime.values.wire import Arrays
from .exported_graph import ExportedGraph
from .replay import Replayer, as_array, open_file

COMPILE_SECONDS = 1800
_MAX_FEEDS = 32


@dataclass(frozen=True)
class Proof:
    """A graph that agreed with PyTorch."""

    graph: TunedGraph
    within_samples: TunedGraph | None
    """The same, held to the samples' sizes. None if only other sizes reach it."""
    largest_error: float


def compile_and_prove(
    exported: ExportedGraph,
    candidate: Candidate,
    target: Target,
    replayer: Replayer,
    tolerance: Tolerance | None,
    scratch: Path,
    for_ensemble: bool = False,
) -> Proof:
    """Compiles each piece of an export, and compares the whole with PyTorch. Raises if that fails."""
    source = exported.sources.get(candidate.backend.source, NotRunError("it is an ONNX file"))
    if isinstance(source, AttemptFailedError):
        raise source
    usual_calls = [call for call in exported.calls if not call.is_beyond]
    if candidate.backend.has_size_profiles:
        if not usual_calls:
            raise NotRunError("it is compiled only for the sizes of the samples")
        exported = exported.closed_around(usual_calls)
    files: list[GraphFile] = []
    runners: list[Runner] = []
    for piece in source.pieces:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        file, conditions = _compile(piece, exported, candidate, target, list(runners), folder, for_ensemble)
        exported = exported.assuming(conditions)
        files.append(file)
        runners.append(open_file(file, target))
    exported, largest_error, notes = _prove(exported, chain(runners), replayer, tolerance)
    if files[0].why_only_in_glue and not target.keeps_graphs_beside_modules:
        notes.append(f"a graph runs in the Python model's process, as {files[0].why_only_in_glue}")
    if target.has_triton_model(files[0]):
        reason = exported.why_not_merged or candidate.backend.rules.why_no_batches(target.release)
        exported = replace(exported, why_not_merged=reason)
    files = _with_batching(exported, candidate, files, runners)

    def tuned(graph: ExportedGraph) -> TunedGraph:
        return TunedGraph(graph.contract, tuple(files), graph.describe_sizes(), (*source.notes, *notes))

    return Proof(tuned(exported), tuned(exported.closed_around(usual_calls)) if usual_calls else None, largest_error)


def _feed(exported: ExportedGraph, call: RecordedCall, earlier: Sequence[Runner] = ()) -> Tensors:
    feed = {n: t for n, t in graph_inputs(exported.contract, call.tensors(), call.numbers).items() if t.numel()}
    return feed | chain(earlier)(feed) if earlier else feed


def _compile(
    piece: Piece,
    exported: ExportedGraph,
    candidate: Candidate,
    target: Target,
    earlier: Sequence[Runner],
    folder: Path,
    for_ensemble: bool,
) -> tuple[GraphFile, Sequence[str]]:
    """Compiles one piece in a child process. Returns its file, and the conditions that the compiler added."""
    calls = [call for call in exported.calls if not call.is_beyond] or list(exported.calls)
    feeds, shapes = [], []
    for index, call in enumerate(sorted(calls, key=lambda call: (call.shapes[0][:1], call.elements))):
        feed = _feed(exported, call, earlier)
        shapes.append(({name: tuple(feed[name].shape) for name in piece.inputs}, call.weight * call.typical))
        if index == 0 or (candidate.loses_precision and index % math.ceil(len(calls) / _MAX_FEEDS) == 0):
            feeds.append(folder / f"feed-{index}.npz")
            np.savez(feeds[-1], **{name: as_array(feed[name]) for name in piece.inputs})  # type: ignore[arg-type]
    backend, into = candidate.backend, folder / "compiled"
    store = folder.with_name(STORE_FOLDER)
    job = Job(piece.path, piece.inputs, piece.outputs, into, store, target.device, candidate.conversion, feeds, shapes)
    job = replace(job, may_be_long=exported.may_be_long, cache_outputs=sorted(cache_outputs_of(exported.contract)))
    job = replace(job, runs_beside_module=target.keeps_graphs_beside_modules, may_be_ensemble_step=for_ensemble)
    job = replace(job, source_bytes=size_with_weights(piece.path))
    compiled = run_in_child(backend.compile, job, seconds=COMPILE_SECONDS)
    for path in feeds[1:]:
        path.unlink()
    reason = compiled.why_only_in_glue or backend.why_release_differs(compiled.path, target.release)
    compiled = replace(compiled, why_only_in_glue=reason)
    for port in (*compiled.inputs, *compiled.outputs):
        if not compiled.why_only_in_glue and (problem := backend.rules.port_problem(port, target.release)):
            raise AttemptFailedError(f"Triton {target.release.name} would not load it: {port.name!r} {problem}")
    facts = {name: value for name, value in vars(compiled).items() if name != "conditions"}
    return GraphFile(piece.module, backend.name, candidate.name, warmup=feeds[0], **facts), compiled.conditions


def _prove(
    exported: ExportedGraph, runner: Runner, replayer: Replayer, tolerance: Tolerance | None
) -> tuple[ExportedGraph, float, list[str]]:
    """Replays the calls. Returns the graph as far as it holds, its largest error, and notes for the report."""
    not_finite: set[str] = set()
    outputs = {name for name, _, _ in exported.contract.outcome.outputs}

    def watched(feed: Tensors) -> Tensors:
        made = {name: tensor for name, tensor in runner(feed).items() if name in outputs or tensor.dtype == torch.bool}
        not_finite.update(name for name, tensor in (feed | made).items() if not tensor.isfinite().all())
        return made

    every_name = (*_feed(exported, exported.calls[0]), *outputs)
    graph = replayer.through(Guard(replace(exported.contract, may_be_infinite=every_name)), watched)
    largest, agreed, notes = 0.0, list[RecordedCall](), []
    for call in sorted(exported.calls, key=lambda call: (call.is_beyond, call.elements)):
        try:
            difference = replayer.difference(exported.group, call, graph, tolerance)
            problem, largest = difference.problem, largest if difference.problem else max(largest, difference.largest)
        except UnprovenError as refusal:
            problem = str(refusal) if call.must_answer else None  # Declining is never wrong.
        except AttemptFailedError as error:
            problem = str(error)
        if problem is None:
            agreed.append(call)
            continue
        if not (call.is_beyond and agreed) or Guard(exported.closed_around(agreed).contract).takes(call.sizes):
            raise DisagreementError(f"on {call.origin}, {problem}")
        exported = exported.closed_around(agreed)
        notes.append(f"a graph is held to the sizes that were proven, as on {call.origin}, {problem}")
        break
    contract = replace(exported.contract, may_be_infinite=tuple(sorted(not_finite)))
    return replace(exported, contract=contract), largest, notes


def _with_batching(
    exported: ExportedGraph, candidate: Candidate, files: Sequence[GraphFile], runners: Sequence[Runner]
) -> list[GraphFile]:
    reason = _why_not_merged(exported, candidate, files, runners)
    max_rows = 0 if reason else max(_rows(call) for call in exported.calls)
    largest = _feed(exported, max(exported.calls, key=lambda call: call.elements), runners)
    return [
        replace(
            file,
            max_batch_size=max_rows,
            why_not_merged=reason,
            largest_exchange=sum(largest[port.name].nbytes for port in (*file.inputs, *file.outputs)),
        )
        for file in files
    ]


def _rows(call: RecordedCall) -> int:
    return next((shape[0] if shape else 1 for shape in call.shapes if math.prod(shape)), 1)


def _why_not_merged(
    exported: ExportedGraph, candidate: Candidate, files: Sequence[GraphFile], runners: Sequence[Runner]
) -> str | None:
    """Says why Triton must not merge requests into one batch for this graph, or returns None.

    It looks at the ports and the recorded shapes first, and then runs the graph to see that rows are independent.
    """
    if candidate.mixes_rows:
        return "dynamic quantisation makes each row depend on the others"
    if exported.why_not_merged:
        return exported.why_not_merged
    ports = [port for file in files for port in (*file.inputs, *file.outputs)]
    if fixed := next((port for port in ports if port.shape[0] != -1), None):
        return f"axis 0 of {fixed.name!r} is not a batch axis"
    names = {port.name for port in ports}

    def inputs_of(call: RecordedCall) -> Tensors:
        return {name: tensor for name, tensor in _feed(exported, call).items() if name in names}

    rows_seen: set[int] = set()
    for call in exported.calls:
        rows_seen |= (rows := set(map(len, inputs_of(call).values())))
        if len(rows) > 1:
            return "its inputs differ in their number of rows"
    first = exported.calls[0]
    one_row = [(1, *shape[1:]) if shape[:1] == (_rows(first),) else shape for shape in first.shapes]
    if min(rows_seen) > 1 and not Guard(exported.contract).takes([*one_row, first.numbers]):
        return "it is never called with one row"
    run, example = chain(runners), inputs_of(exported.calls[0])

    def answer(arrays: Arrays) -> Arrays:
        feed = {name: torch.from_numpy(array.copy()).to(example[name].dtype) for name, array in arrays.items()}
        return {name: as_array(tensor) for name, tensor in run(feed).items()}

    usual = sorted(exported.calls, key=lambda call: (not call.typical, call.entry_rows != 2, call.elements))[:3]
    requests = [{name: as_array(tensor) for name, tensor in inputs_of(call).items()} for call in usual]
    tolerance = tolerance_for([candidate.precision])
    return why_rows_depend(answer, requests, max(rows_seen), lambda a, b: compare(a, b, tolerance, inner=True))
