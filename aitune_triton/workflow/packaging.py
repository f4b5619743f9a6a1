"""The `package` job: writes the files that deploy a finished repository."""

from pathlib import Path

from ..deploy.files import Deployment, require_replaceable, write_deployment
from ..deploy.requirements import find_requirements
from ..emit.staging import require_writable
from ..records.options import PackageOptions, require_outside
from ..validate.integrity import require_unchanged
from .verifying import entries_named


def package(repository: Path, options: PackageOptions) -> Deployment:
    """Packages the served versions of one entry, or of all."""
    require_outside(options.out, repository, "--out")
    require_writable(options.out, "--out")
    manifests = entries_named(repository, options.name)
    require_replaceable(options.out, repository, manifests)
    require_unchanged(repository, manifests)
    requirements = find_requirements(repository, manifests, has_extra_index=options.extra_index_url is not None)
    return write_deployment(repository, manifests, requirements, options)
