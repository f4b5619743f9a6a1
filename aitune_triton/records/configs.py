"""Reads a model's `config.pbtxt` as it is now: an operator may have edited it."""

from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..errors import BadInputError


def instances_of(model_folder: Path) -> int:
    path = model_folder / "config.pbtxt"
    if not path.is_file():
        return 1
    try:
        config = text_format.Parse(path.read_bytes(), ModelConfig(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise BadInputError(f"{path} is not a Triton config: {error}") from None
    return sum(max(group.count, 1) * max(len(group.gpus), 1) for group in config.instance_group) or 1
