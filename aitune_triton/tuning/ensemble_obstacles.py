"""Finds what rules an ensemble out, apart from the trace itself."""

import dis
import functools
from types import CodeType

import torch

from ..export.observation import Observation
from ..host.files import is_installed_code
from ..records.options import Layout, TuneOptions
from ..records.survey import Survey
from ..records.user_model import UserModel
from ..runtime.pipeline import Pipeline
from ..runtime.specs import Kind, Reads
from ..runtime.state.frozen import ReadState
from ..runtime.state.walker import names_in

_WRITING_CALLS = ("setattr", "update", "setdefault", "clear", "pop", "insert", "remove", "set")


def why_no_ensemble(model: UserModel, survey: Survey, options: TuneOptions) -> str | None:
    """Says what in the model's interface or behaviour needs a glue, or returns None."""
    has_preprocess, is_required = "preprocess" in model.pipeline.steps, options.layout == Layout.ENSEMBLE
    interface = survey.interface
    if interface.has_sequences:
        return "the model keeps state, and the steps of an ensemble share no memory"
    if interface.streams:
        return "run() yields"
    if model.batch_requests:
        return "batch_requests calls the code once for several requests, which the steps of an ensemble do not"
    if interface.seeded:
        return "the code draws random numbers"
    if survey.kept_values:
        return f"a call changes {survey.kept_values[0]!r}, and the steps of an ensemble share no memory"
    if both := {field.name for field in interface.inputs} & {field.name for field in interface.outputs}:
        return f"{min(both)!r} names an input and an output, which an ensemble cannot tell apart"
    for field in interface.inputs:
        if not has_preprocess and field.kind not in (Kind.TENSOR, Kind.NUMBER):
            return f"input {field.name!r} is not a tensor, and there is no preprocess() to make it one"
        if not is_required and (field.optional or field.kind == Kind.NUMBER):
            kind = "optional" if field.optional else "a number"
            return f"input {field.name!r} is {kind}, and an ensemble could serve only the cases that were recorded"
    return None


def why_steps_share_state(pipeline: Pipeline, survey: Survey, run: torch.nn.Module, reads: Reads) -> str | None:
    """Says what `preprocess` may set for `run`. Every sample may leave that as it was, so the code counts."""
    observation = Observation()
    arguments = pipeline.arguments(survey.calls[0].request, survey.interface)
    with torch.no_grad(), observation.watching_everything():
        pipeline.preprocess(arguments)
    codes = [code for code in observation.codes if _is_users(code)]
    read = ReadState(run, reads.names, reads.homes).data_names
    if shared := {name for code in codes if _writes(code) for name in names_in(code)} & read:
        return f"preprocess() may set {min(shared)!r}, which run() reads, and the steps of an ensemble share no memory"
    return None


def _is_users(code: CodeType) -> bool:
    is_generated = code.co_filename == "<string>" and code.co_name.startswith("__")  # As a dataclass's methods are.
    return not (is_generated or is_installed_code(code.co_filename))


def _writes(code: CodeType) -> bool:
    is_in_place = any(name in _WRITING_CALLS or (name.endswith("_") and name[0] != "_") for name in code.co_names)
    return is_in_place or not _writing_instructions().isdisjoint(_instructions_of(code))


@functools.cache
def _writing_instructions() -> set[str]:
    """Asks the compiler which instructions write to an object or a global. They differ between versions of Python."""
    places = "a.name", "a[b]", "a[b:c]", "a[:]", "a[b:c:d]"
    writes = "; ".join(f"{place} = e; del {place}" for place in places) + "; global g; g = e"
    reads = "; ".join(f"x = {place}" for place in places) + "; x = e"
    found = []
    for body in (writes, reads):
        module = compile(f"def probe(a, b, c, d, e): {body}", "<probe>", "exec")
        found.append(_instructions_of(next(item for item in module.co_consts if isinstance(item, CodeType))))
    return found[0] - found[1]


def _instructions_of(code: CodeType) -> set[str]:
    return {instruction.opname for instruction in dis.get_instructions(code)}
