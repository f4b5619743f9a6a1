"""Holds calls to the signatures of TensorRT's own Python bindings, which need neither a GPU nor its libraries.

As a script, it prints their classes and the docstrings of their members, in which pybind11 writes each signature.
"""

import functools
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import pytest


def _print_api():
    import tensorrt_bindings as trt

    owners = {"module": trt} | {name: value for name, value in vars(trt).items() if isinstance(value, type)}
    docs = {name: {m: getattr(owner, m, None).__doc__ or "" for m in dir(owner)} for name, owner in owners.items()}
    print(json.dumps(docs))


@functools.cache
def api():
    """The bindings link to libraries that PyPI does not hold, so they are imported beside empty ones."""
    if not (spec := importlib.util.find_spec("tensorrt_bindings")):
        pytest.skip("tensorrt-cu13-bindings is not installed")
    extension = Path(spec.origin).with_name("tensorrt.so")
    listing = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", extension], text=True)
    functions = re.findall(r"UND ((?:create|get|init)[A-Z]\w+)$", listing, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        for library in re.findall(r"\[(libnv\S+)\]", listing):
            source = "".join(f"long {name}() {{ return 0; }}" for name in functions)
            subprocess.run(
                ["cc", "-shared", "-xc", "-", "-o", f"{folder}/{library}"], input=source, text=True, check=True
            )
        environment = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": str(extension.parents[1])}
        script = f"import runpy; runpy.run_path({__file__!r})['_print_api']()"
        return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))


def _takes(doc, count):
    """Whether an overload takes that many arguments by position."""
    for parameters in re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", doc, re.MULTILINE):
        listed = [p for p in re.split(r", (?=\w+: )", parameters) if p and not p.startswith("self: ")]
        if sum(" = " not in parameter for parameter in listed) <= count <= len(listed):
            return True
    return False


class Watched:
    """Passes everything on to `target`, which is TensorRT-RTX or a double, and fails on what TensorRT does not have."""

    def __init__(self, target, used=None):
        self.target, self.used = target, set() if used is None else used

    def __getattr__(self, name):
        owner = "module" if isinstance(self.target, ModuleType) else type(self.target).__name__
        assert name in api()[owner], f"TensorRT's {owner} has no {name}"
        self.used.add((owner, name))
        member = getattr(self.target, name)
        if isinstance(member, type):
            members = getattr(member, "__members__", None)
            if members is not None:
                return type(name, (), {key: value for key, value in members.items() if key in api()[name]})
            return member if name.endswith("Logger") else self._checked(member, api()[name]["__init__"], name)
        return self._checked(member, api()[owner][name], name) if callable(member) else member

    def _checked(self, function, doc, name):
        def call(*arguments):
            assert _takes(doc, len(arguments)), f"{name} does not take {len(arguments)} arguments: {doc}"
            result = function(*(given.target if isinstance(given, Watched) else given for given in arguments))
            is_plain = hasattr(type(result), "__members__") or type(result).__name__ in (
                "Dims",
                "IHostMemory",
                "ParserError",
            )
            return Watched(result, self.used) if type(result).__name__ in api() and not is_plain else result

        return call
