"""The rules by which Triton's native `onnxruntime` and `tensorrt` backends refuse a model.

Every emitted model is held to them, and the embedded server's backends apply them when they load one.
A config here is a dict, as Triton hands it to a backend.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .runtime.dtypes import DTYPES
from .runtime.specs import Port, Shape

Config = Mapping[str, Any]

_TENSORRT_DTYPES = ("float32", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool")


def backend_shape(config: Config, tensor: Config) -> Shape:
    """The shape that the backend sees: reshaped, and with the batch axis."""
    dims = tensor["reshape"].get("shape", ()) if "reshape" in tensor else tensor.get("dims", ())
    return ((-1,) if config.get("max_batch_size", 0) else ()) + tuple(map(int, dims))


def load_problems(
    config: Config, inputs: Sequence[Port], outputs: Sequence[Port], profiles: int = 0, bfloat16: bool = True
) -> list[str]:
    is_plan = config["backend"] == "tensorrt"
    problems = list(_plan_problems(config, profiles) if is_plan else _session_problems(config))
    for side, ports in (("input", inputs), ("output", outputs)):
        listed = {tensor["name"]: tensor for tensor in config.get(side, ())}
        known = {port.name: port for port in ports}
        problems += [f"the graph has no {side} {name!r}" for name in listed if name not in known]
        if side == "input" or is_plan:
            problems += [f"the config must list {side} {name!r}" for name in known if name not in listed]
        for name in listed.keys() & known.keys():
            port = known[name]
            if problem := port_problem(port, config["backend"], bfloat16) or _mismatch(
                config, listed[name], port, side
            ):
                problems.append(f"{side} {name!r} {problem}")
    return problems


def require_loadable(config: Config, inputs: Sequence[Port], outputs: Sequence[Port], profiles: int = 0) -> None:
    if problems := load_problems(config, inputs, outputs, profiles):
        raise ValueError(f"the native {config['backend']} backend refuses this config: {'; '.join(problems)}")


def port_problem(port: Port, backend: str, bfloat16: bool) -> str | None:
    """What no config can make up for. `bfloat16`: whether the release's onnxruntime backend exchanges it."""
    dtypes = _TENSORRT_DTYPES if backend == "tensorrt" else [name for name in DTYPES if bfloat16 or name != "bfloat16"]
    if port.dtype not in dtypes:
        return f"is {port.dtype}, which this backend cannot exchange"
    if 0 in port.shape:
        return "has an axis of size 0, which a config cannot declare"
    return "has rank 0, which a config cannot declare" if backend == "tensorrt" and not port.shape else None


def _mismatch(config: Config, tensor: Config, port: Port, side: str) -> str | None:
    is_plan, shape = config["backend"] == "tensorrt", backend_shape(config, tensor)
    if tensor["data_type"] != DTYPES[port.dtype].config:
        return f"is {DTYPES[port.dtype].config} in the graph, but {tensor['data_type']} in the config"
    if tensor.get("optional"):
        return "cannot be optional"
    if tensor.get("allow_ragged_batch"):
        return None if port.shape == (-1,) else "is ragged, so its shape in the graph must be [-1]"
    if not port.shape:
        return None if set(shape) == {1} else "has rank 0, so it needs max_batch_size 0 and dims [1]"
    if config.get("max_batch_size", 0) and port.shape[0] != -1:
        return "must have a dynamic axis 0, as max_batch_size is above 0"

    def fits(declared: int, real: int) -> bool:
        return declared == real or (real == -1 and (is_plan or side == "input")) or (declared == -1 and is_plan)

    if len(shape) != len(port.shape) or not all(map(fits, shape, port.shape)):
        return f"has shape {list(port.shape)} in the graph, but {list(shape)} in the config"
    return None


def _session_problems(config: Config) -> Iterator[str]:
    for key, parameter in config.get("parameters", {}).items():
        if key.endswith("_op_thread_count") and not parameter["string_value"].isdigit():
            yield f"parameter {key!r} must be a whole number"
        if key == "execution_mode" and parameter["string_value"] not in ("0", "1"):
            yield "parameter 'execution_mode' must be 0 or 1"


def _plan_problems(config: Config, profiles: int) -> Iterator[str]:
    for group in config.get("instance_group", ()):
        if group.get("kind") == "KIND_CPU":
            yield "a plan needs GPU instances"
        for profile in group.get("profile", ()):
            if not profile.isdigit() or int(profile) >= profiles:
                yield f"the plan has no profile {profile!r}"
