"""Builds one candidate from an export, and proves it on the recorded calls."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import torch

from ..backends.base import Job
from ..backends.precisions import tolerance_for
from ..backends.target import Candidate, Target
from ..checks.comparison import compare
from ..checks.row_independence import why_rows_depend
from ..errors import AttemptFailedError, summarize
from ..export.onnx_export import Piece
from ..host.child import run_in_child
from ..records.capture import CallGroup, RecordedCall
from ..records.tolerance import Tolerance
from ..records.tuning import GraphFile, TunedGraph
from ..runtime.dispatch.guard import Guard, Runner, Tensors, chain, graph_inputs
from ..runtime.specs import Contract
from ..runtime.values.wire import Arrays
from .replay import Replayer, as_array

BUILD_SECONDS = 1800
_MOST_FEEDS = 32


@dataclass(frozen=True)
class Export:
    """A graph, and the recorded calls that it takes."""

    pieces: Sequence[Piece]
    contract: Contract
    group: CallGroup
    calls: Sequence[RecordedCall]
    why_not_merged: str | None


def call_size(call: RecordedCall) -> int:
    return sum(map(math.prod, call.shapes))


def realize(
    export: Export, candidate: Candidate, target: Target, replayer: Replayer, tolerance: Tolerance | None, scratch: Path
) -> tuple[TunedGraph, float]:
    """The graph, and its largest error."""
    files: list[GraphFile] = []
    runners: list[Runner] = []
    try:
        for piece in export.pieces:
            files.append(_build(piece, export, candidate, target, list(runners), Path(tempfile.mkdtemp(dir=scratch))))
            runners.append(candidate.backend.open_runner(files[-1].path, target.device))
        contract, largest_error = _prove(export, chain(runners), replayer, tolerance)
        reason = _why_not_merged(export, candidate, files, runners)
    except AttemptFailedError:
        raise
    except Exception as error:
        raise AttemptFailedError(summarize(error)) from error
    max_rows = 0 if reason else max(len(next(iter(_feed(export, call).values()))) for call in export.calls)
    sizes = {name: tensor.nbytes for name, tensor in _feed(export, max(export.calls, key=call_size), runners).items()}
    files = [
        replace(
            file,
            max_batch_size=max_rows,
            why_not_merged=reason,
            largest_exchange=sum(sizes[port.name] for port in (*file.inputs, *file.outputs)),
        )
        for file in files
    ]
    return TunedGraph(contract, tuple(files)), largest_error


def _feed(export: Export, call: RecordedCall, earlier: Sequence[Runner] = ()) -> Tensors:
    feed = {n: t for n, t in graph_inputs(export.contract, call.tensors(), call.numbers).items() if t.numel()}
    return feed | chain(earlier)(feed) if earlier else feed


def _build(
    piece: Piece, export: Export, candidate: Candidate, target: Target, earlier: Sequence[Runner], folder: Path
) -> GraphFile:
    names = [value.name for value in onnx.load(piece.path, load_external_data=False).graph.input]
    calls = sorted(export.calls, key=lambda call: (call.shapes[0][:1], call_size(call)))
    feeds, shapes = [], []
    for index, call in enumerate(calls):
        feed = _feed(export, call, earlier)
        shapes.append(({name: tuple(feed[name].shape) for name in names}, call.weight * call.typical))
        if index == 0 or (candidate.loses_precision and index % math.ceil(len(calls) / _MOST_FEEDS) == 0):
            feeds.append(folder / f"feed-{index}.npz")
            np.savez(feeds[-1], **{name: as_array(feed[name]) for name in names})  # type: ignore[arg-type]
    job = Job(piece.path, names, (), folder / "built", target.device, candidate.conversion, feeds, shapes)
    built = run_in_child(candidate.backend.compile, job, seconds=BUILD_SECONDS)
    for path in feeds[1:]:
        path.unlink()
    for port in (*built.inputs, *built.outputs):
        if problem := candidate.backend.rules.port_problem(port, target.release):
            raise AttemptFailedError(f"Triton {target.release.name} would not load it: {port.name!r} {problem}")
    return GraphFile(piece.module, candidate.backend.name, warmup=feeds[0], **vars(built))


def _prove(export: Export, runner: Runner, replayer: Replayer, tolerance: Tolerance | None) -> tuple[Contract, float]:
    not_finite: set[str] = set()
    outputs = {name for name, _, _ in export.contract.outcome.outputs}

    def watched(feed: Tensors) -> Tensors:
        made = {name: tensor for name, tensor in runner(feed).items() if name in outputs or tensor.dtype == torch.bool}
        not_finite.update(name for name, tensor in (feed | made).items() if not tensor.isfinite().all())
        return made

    every_name = (*_feed(export, export.calls[0]), *outputs)
    graph = replayer.through(Guard(replace(export.contract, may_be_infinite=every_name)), watched)
    largest = 0.0
    for call in sorted(export.calls, key=call_size):
        try:
            difference = replayer.difference(export.group, call, graph, tolerance)
        except Exception as error:
            raise AttemptFailedError(f"on {call.origin}, {summarize(error)}") from error
        if difference.problem:
            raise AttemptFailedError(f"on {call.origin}, {difference.problem}")
        largest = max(largest, difference.largest)
    return replace(export.contract, may_be_infinite=tuple(sorted(not_finite))), largest


def _why_not_merged(
    export: Export, candidate: Candidate, files: Sequence[GraphFile], runners: Sequence[Runner]
) -> str | None:
    if candidate.mixes_rows:
        return "dynamic quantisation makes each row depend on the others"
    if export.why_not_merged:
        return export.why_not_merged
    ports = [port for file in files for port in (*file.inputs, *file.outputs)]
    if fixed := next((port for port in ports if port.shape[0] != -1), None):
        return f"axis 0 of {fixed.name!r} is not a batch axis"
    names = {port.name for port in ports}
    run = chain(runners)
    rows_seen: set[int] = set()
    for call in export.calls:
        rows = {len(tensor) for name, tensor in _feed(export, call).items() if name in names}
        if len(rows) > 1:
            return "its inputs differ in their number of rows"
        rows_seen |= rows
    if min(rows_seen) > 1:
        return "it is never called with one row"
    example = _feed(export, export.calls[0])

    def answer(arrays: Arrays) -> Arrays:
        feed = {name: torch.from_numpy(array.copy()).to(example[name].dtype) for name, array in arrays.items()}
        return {name: as_array(tensor) for name, tensor in run(feed).items()}

    def requests() -> Iterator[Arrays]:
        for call in sorted(export.calls, key=lambda call: (not call.typical, call.entry_rows != 2, call_size(call)))[
            :3
        ]:
            yield {name: as_array(tensor) for name, tensor in _feed(export, call).items() if name in names}

    tolerance = tolerance_for([candidate.precision])
    return why_rows_depend(answer, list(requests()), max(rows_seen), lambda a, b: compare(a, b, tolerance, inner=True))
