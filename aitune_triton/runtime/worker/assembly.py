"""Puts a worker's parts together around a loaded pipeline."""

from dataclasses import dataclass
from pathlib import Path

from ..pipeline import Pipeline
from ..specs import Role, Serving
from ..values.board import Board
from .bundle import SOURCE_FOLDER
from .cache_budget import cache_budget
from .ensemble_steps import Postprocess, Preprocess
from .glue import Glue
from .isolation import Isolation
from .lanes import cores_of
from .relay_link import RelayLink
from .routing import route_modules
from .sequences import Sequences
from .turns import RequestHandler, Turns
from .usual_state import make_first_call, take_snapshot


@dataclass(frozen=True)
class Runtime:
    """A worker that is ready for requests."""

    turns: Turns
    link: RelayLink
    sequences: Sequences | None

    def end_sequence(self, name: int | str) -> None:
        assert self.sequences
        self.sequences.end(name)

    def tick(self, now: float) -> None:
        """Does what depends on time alone."""
        self.turns.tick()
        if self.sequences:
            self.sequences.drop_idle_ones(now)
        self.link.send_counts()


def assemble(
    pipeline: Pipeline,
    serving: Serving,
    folder: Path,
    link: RelayLink,
    board: Board,
    time_limit: float,
    copies_weights: bool = False,
) -> Runtime:
    """Puts together all that a worker needs to answer requests.

    With `copies_weights`, a write into any weight can be undone, for twice the memory.
    """
    source, turns = folder / SOURCE_FOLDER, Turns(link, board, time_limit)
    make_first_call(pipeline, serving, folder, source)
    budget, routed = cache_budget(serving.device, serving.instances), pipeline
    if serving.role == Role.GLUE:
        # A graph runs during other requests' turns, so it must not read weights that they write to.
        lends_weights = not (copies_weights or serving.written_objects)
        routed = route_modules(pipeline, serving, folder, link, turns, budget, lends_weights)
    usual = take_snapshot(pipeline, source, None if copies_weights else serving.written_objects)
    sequences = (
        Sequences(routed, usual, link.tally, turns.raise_if_stopped) if serving.interface.has_sequences else None
    )
    if not sequences:  # A sequence draws on from where a newly loaded model would.
        routed.seed_own_generators = usual.seed_generators
    handler: RequestHandler
    if serving.role == Role.GLUE:
        handler = Glue(routed, serving.interface, turns.send_response, serving.batch_requests, sequences)
    elif serving.role == Role.PREPROCESS:
        handler = Preprocess(pipeline, serving, link, turns)
    else:
        handler = Postprocess(pipeline, serving)
    max_in_flight = serving.most_in_flight
    if max_in_flight > 1 and usual.shared_resource:
        link.log_warning(f"requests run one after the other, as all of them would use {usual.shared_resource!r}")
        max_in_flight = 1
    turns.open(handler, Isolation(usual), max_in_flight, serving.batch_requests, budget.requests, cores_of(serving))
    return Runtime(turns, link, sequences)
