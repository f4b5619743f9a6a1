"""Chooses the settings that a tuned model is served with."""

import functools
from pathlib import Path

from ..checks.comparison import Judge
from ..emit.repository import Emitter, Naming
from ..errors import CheckFailedError
from ..perf.placement import Choices
from ..perf.serving_search import Found, ServingSearch, Stages
from ..records.options import BuildOptions
from ..validate.answers import check_answers, require_right
from .tuning_driver import Tuned


def search_settings(
    tuned: Tuned, choices: Choices, emitter: Emitter, judge: Judge, options: BuildOptions, folder: Path
) -> Found:
    stages = Stages(
        lambda into, name, settings: tuple(m.name for m in emitter.write_models(into, Naming(name), settings)),
        lambda entry, calls: require_right(check_answers(entry, calls, judge, crowded=False)),
    )
    search = functools.partial(ServingSearch(stages, tuned.survey, options, folder).run, choices)
    evidence = (choices.first(), options.search_time, str(options.programs))
    try:
        return tuned.cache.measured("the serving search", evidence, search)
    except CheckFailedError as error:  # If the first settings are at fault, validation says how.
        return Found(choices.first(), notes=(f"The serving search was given up: {error}",))
