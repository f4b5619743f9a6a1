"""Reads a model's `config.pbtxt` as it is now: an operator may have edited it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..errors import BadInputError
from .manifest import Manifest, read_manifests, read_versions

CONFIG_FILE = "config.pbtxt"

_VERSION_POLICY = re.compile(rb"^version_policy\s*:?\s*\{[^{}]*\{[^{}]*\}\s*\}\n?", re.MULTILINE)


def instances_of(model_folder: Path) -> int:
    groups = _read_config(model_folder).instance_group
    return sum(max(group.count, 1) * max(len(group.gpus), 1) for group in groups) or 1


def served_versions(model_folder: Path) -> list[Manifest]:
    """Returns the versions that the config has Triton load. The last is the current one, which clients get."""
    versions, policy = read_versions(model_folder), _read_config(model_folder).version_policy
    if policy.HasField("all"):
        return versions
    if policy.HasField("specific"):
        return [manifest for manifest in versions if manifest.version in policy.specific.versions]
    return versions[-(policy.latest.num_versions or 1) :]


def served_manifests(repository: Path) -> list[Manifest]:
    names = dict.fromkeys(manifest.name for manifest in read_manifests(repository))
    return [manifest for name in names for manifest in served_versions(repository / name)]


def warmup_files(model_folder: Path) -> set[str]:
    """Returns the names of the files in `warmup/` that the config uses."""
    requests = _read_config(model_folder).model_warmup
    return {tensor.input_data_file for request in requests for tensor in request.inputs.values()} - {""}


def serving_only(config: bytes, versions: Iterable[int]) -> bytes:
    """Returns the text of a config with another `version_policy`, and all else as it was."""
    policy = f"version_policy {{ specific {{ versions: {sorted(versions)} }} }}\n".encode()
    changed, count = _VERSION_POLICY.subn(policy, config)
    return changed if count else config.removesuffix(b"\n") + b"\n" + policy


def forms_as_built(config: bytes) -> list[bytes]:
    """Returns what a config may have been when it was built, if only its `version_policy` has changed since."""
    return [_VERSION_POLICY.sub(policy, config) for policy in (b"", b"version_policy { all {} }\n")]


def _read_config(model_folder: Path) -> Any:
    path = model_folder / CONFIG_FILE
    if not path.is_file():
        return ModelConfig()
    try:
        return text_format.Parse(path.read_bytes(), ModelConfig(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise BadInputError(f"{path} is not a Triton config: {error}") from None
