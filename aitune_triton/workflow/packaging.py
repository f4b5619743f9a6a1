"""The `package` job."""

from pathlib import Path

from ..deploy.files import require_replaceable, write_deployment
from ..deploy.requirements import pinned_requirements
from ..emit.staging import require_writable
from ..records.manifest import read_versions
from ..records.options import require_outside
from ..validate.integrity import require_unchanged
from .verifying import choose_entry


def package(repository: Path, out: Path, name: str | None) -> list[str]:
    """Packages every version of one entry. Returns warnings."""
    require_outside(out, repository, "--out")
    require_writable(out, "--out")
    require_replaceable(out, repository)
    versions = read_versions(repository / choose_entry(repository, name).name)
    require_unchanged(repository, versions, but_for_configs=True)
    return write_deployment(out, repository, versions, pinned_requirements(repository, versions))
