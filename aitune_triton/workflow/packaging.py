"""The `package` job."""

from pathlib import Path

from ..deploy.files import Deployment, require_replaceable, write_deployment
from ..deploy.requirements import pinned_requirements
from ..emit.staging import require_writable
from ..records.options import require_outside
from ..validate.integrity import require_unchanged
from .verifying import entries_named


def package(repository: Path, out: Path, name: str | None) -> Deployment:
    """Packages every version of one entry, or of all."""
    require_outside(out, repository, "--out")
    require_writable(out, "--out")
    manifests = entries_named(repository, name)
    require_replaceable(out, repository, manifests)
    require_unchanged(repository, manifests)
    return write_deployment(out, repository, manifests, pinned_requirements(repository, manifests))
