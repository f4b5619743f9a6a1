"""Chooses how a tuned model is served: by rule, by one comparison of layouts, or by the serving search."""

import functools
from pathlib import Path

from ..checks.comparison import Judge
from ..emit.repository import Emitter, Naming
from ..errors import CheckFailedError
from ..perf.gain import loads_to_compare
from ..perf.placement import Choices
from ..perf.serving_search import Found, ServingSearch, Stages
from ..records.options import BuildOptions
from ..validate.answers import check_answers, require_right
from .stopwatch import Stopwatch
from .tuning_driver import Tuned


def choose_settings(
    tuned: Tuned,
    choices: Choices,
    emitter: Emitter,
    judge: Judge,
    options: BuildOptions,
    folder: Path,
    stopwatch: Stopwatch,
) -> Found:
    """Returns the settings to serve with: from the search, from a trial of glue against ensemble, or by rule.

    If a search or trial fails, it returns the settings by rule, with a note.
    """
    stages = Stages(
        lambda into, name, settings: tuple(m.name for m in emitter.write_models(into, Naming(name), settings)),
        lambda entry, calls: require_right(check_answers(entry, calls, judge, crowded=False)),
    )
    search = ServingSearch(stages, tuned.survey, options, folder)
    # The way between an ensemble's steps adds nothing that could be measured to a request that takes seconds.
    is_quick = loads_to_compare(options, tuned.seconds_in_pytorch)[1] is None
    if options.searches:
        doing, run = "Searching for the fastest way to serve it", functools.partial(search.run, choices)
    elif options.perf and is_quick and (rival := choices.rival_layout):
        doing, run = "Comparing two ways to serve it", functools.partial(search.compare, choices, rival)
    else:
        return Found(choices.first())
    evidence = (choices.first(), options.search_time, str(options.programs))
    with stopwatch.stage("search", doing):
        try:
            return tuned.cache.measured("the serving search", evidence, run)
        except CheckFailedError as error:  # If the first settings are at fault, validation says how.
            return Found(choices.first(), notes=(f"No other way to serve it was measured: {error}",))
