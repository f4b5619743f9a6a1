"""The installed libraries."""

import functools
import importlib.metadata
import platform
from collections.abc import Iterable, Mapping

_ALWAYS_LISTED = ("aitune-triton", "torch", "onnx", "onnxscript", "numpy")


def library_versions(more: Iterable[str] = ()) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in (*_ALWAYS_LISTED, *more):
        if distribution := next(iter(importlib.metadata.distributions(name=name)), None):
            versions[name] = distribution.version
    return versions


def distributions_of(modules: Iterable[str]) -> dict[str, str]:
    """Returns the names and versions of the distributions that provide these modules."""
    homes = _distributions_by_package()
    names = {name for module in modules for name in homes.get(module.partition(".")[0], ())}
    return {name: importlib.metadata.version(name) for name in sorted(names, key=str.lower)}


@functools.cache
def _distributions_by_package() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()
