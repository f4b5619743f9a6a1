"""Finds out whether a repository's compiled graphs load on this machine, before Triton fails on one."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from ..backends.base import Backend
from ..errors import MissingError
from ..records.manifest import Manifest, read_manifests
from ..records.options import Layout
from ..runtime.graphs.hardware import why_unmet
from .programs import installed_program

logger = logging.getLogger(__name__)

_ADVICE = "Build again where it will be served, inside the same Triton image."


def models_to_leave_out(repository: Path, given: Path | None, table: Sequence[Backend]) -> set[str]:
    """Returns the models that cannot run here and that a glue can do without. Any other is an error."""
    is_native, left_out = installed_program("tritonserver", given) is not None, set()
    for manifest in read_manifests(repository):
        unfit = unfit_models(manifest)
        for (model, built_with), backend in itertools.product(manifest.plans.items(), table):
            if model not in unfit and backend.name in built_with:
                for problem in backend.host_problems(model, built_with, manifest.device, is_native):
                    raise MissingError(f"{problem} {_ADVICE}")
        for model, reason in unfit.items():
            if manifest.settings.layout == Layout.ENSEMBLE:
                raise MissingError(f"{model} cannot run here: {reason}. {_ADVICE}")
            logger.warning("Warning: %s is not loaded, as %s. The next proven backend answers.", model, reason)
            left_out.add(model)
    return left_out


def unfit_models(manifest: Manifest) -> dict[str, str]:
    """Returns the models that were compiled for another machine, each with the reason."""
    return {model: why for model, needs in manifest.needs.items() if (why := why_unmet(needs, manifest.device))}
