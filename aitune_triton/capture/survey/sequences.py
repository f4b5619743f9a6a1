"""Surveys a model that keeps state from one request to the next.

Each sequence counts as one call of the entry. Its requests are joined as the responses of a stream are, and so are
their answers. All that records, proves and verifies a call then does so for whole sequences.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...errors import BadInputError, user_code
from ...records.stored_calls import size_in_bytes
from ...records.survey import Survey
from ...records.user_model import UserModel
from ...runtime.pipeline import Pipeline
from ...runtime.specs import SEED, SetUp
from ...runtime.state.snapshot import Snapshot, put_back, set_aside
from ...runtime.values.streams import joined
from ...runtime.values.wire import Arrays
from ..loading.declared import Declared, read_declared, resolve_bounds
from ..loading.sequence_samples import read_sequences
from .answering import Answerer
from .first_call import enter_usual_state
from .interleaving import why_not_interleaved
from .probes import Probe
from .statelessness import depends_on_seed

_KEPT_SAMPLES = 6
_MIN_LONG_CALLS, _TIMES_THE_LONGEST, _MAX_LONG_CALLS = 200, 10, 2000
_MAX_LONG_BYTES = 16 << 20
_WHY_NOT_MERGED = "its requests belong to sequences"


def survey_sequences(model: UserModel) -> tuple[Survey, Declared]:
    """Surveys a newly loaded model, and leaves it so: every sequence starts from there."""
    if model.batch_requests:
        raise BadInputError("batch_requests cannot go with start_sequence, as each sequence has its own state.")
    sequences, interface, notes = read_sequences(model.pipeline, model.samples)
    declared = read_declared(model.dynamic_shapes, model.pipeline, [field.name for field in interface.inputs])
    shapes = [{name: array.shape for name, array in call.items()} for calls in sequences for call in calls]
    interface = replace(interface, api=model.api, bounds=resolve_bounds(declared.entry, shapes, 1))
    answerer = Answerer(model.pipeline, interface)
    usual = enter_usual_state(model, answerer.answer, {}, None)
    if usual.had_lazy_parameters:
        raise BadInputError("The model has lazy parameters. Call it once in load_model(), so that it makes them.")
    changes: set[str] = set()
    calls = answerer.collect(_probes(sequences, answerer), lambda: changes.update(usual.changes()))
    first = max((call for call in calls if call.is_sample), key=lambda call: len(call.request))
    if problem := answerer.compare(first.answer, _among_others(model.pipeline, usual, answerer, first.request)).problem:
        raise BadInputError(
            f"The same sequence gets other answers beside another ({problem}). The model may read a clock or a "
            "file, or keep state where it cannot be followed: outside its attributes and your own modules' globals."
        )
    interface = replace(
        interface,
        inputs=tuple(
            replace(field, shape=_declarable(field.name, field.shape, answerer)) for field in interface.inputs
        ),
        outputs=tuple(
            replace(field, shape=_declarable(None, field.shape, answerer)) for field in answerer.outputs.values()
        ),
        results=tuple(answerer.results),
        seeded=depends_on_seed(answerer.answer, [calls[0].request], answerer.compare),
    )
    why_no_turns = why_not_interleaved(model, answerer.answer, calls[0], answerer.compare)
    usual.restore()
    set_up = SetUp(is_in_saved_model=False)
    survey = Survey(interface, calls, _WHY_NOT_MERGED, (), (*notes, *answerer.notes), (), why_no_turns, set_up)
    return replace(survey, written_objects=tuple(sorted(usual.large_objects_among(changes)))), declared


def _among_others(pipeline: Pipeline, usual: Snapshot, answerer: Answerer, sequence: Arrays) -> Arrays:
    """Answers a sequence as the server would if a whole other one came after its first request."""
    interface, answers = replace(answerer.interface, outputs=tuple(answerer.outputs.values())), []
    with user_code("on a sample"):
        for arguments in pipeline.calls_of(sequence, interface, SEED):
            answers.append(pipeline.answer_call(arguments, interface))
            if len(answers) == 1:
                own = set_aside(usual.changed_cells())
                pipeline.answer(sequence, interface, SEED)
                usual.restore()
                put_back(own)
    return joined(filter(None, answers))


def _declarable(name: str | None, shape: Sequence[int], answerer: Answerer) -> tuple[int, ...]:
    """Opens the axes that `dynamic_shapes` names, and those of size 0, which a config cannot declare."""
    declared = {bound.axis for bound in answerer.interface.bounds if bound.input == name}
    return tuple(-1 if axis in declared or not size else size for axis, size in enumerate(shape))


def _probes(sequences: Sequence[Sequence[Arrays]], answerer: Answerer) -> Iterator[Probe]:
    longest = max(sequences, key=len)
    extremes = [extreme(sequences, key=lambda calls: extreme(map(size_in_bytes, calls))) for extreme in (min, max)]
    for number, calls in enumerate(sequences, 1):
        if number <= _KEPT_SAMPLES or any(calls is kept for kept in (longest, *extremes)):
            yield Probe(joined(calls), f"sample {number}", typical=True, must_run=True)
    # Rounding may add up from call to call. The first and last calls of a sample may be special, as with an end flag.
    middles = [call for calls in sequences for call in calls[1:-1] or calls[-1:]]
    length = min(max(_MIN_LONG_CALLS, _TIMES_THE_LONGEST * len(longest)), _MAX_LONG_CALLS)
    length = min(length, _MAX_LONG_BYTES // max(1, *map(size_in_bytes, middles)))
    while length > len(longest):
        long = joined([longest[0], *itertools.islice(itertools.cycle(middles), length - 1)])
        if answerer.answer_if_taken(long) is not None:
            yield Probe(long, f"a sequence of {length} calls", must_answer=False, is_beyond=True)
            return
        length //= 2
