"""Notices what `load_model()` does besides returning the model. A saved model would not bring that to the server.

Changes to the user's own classes, functions and globals are seen by comparing. A library can keep a setting anywhere,
so those are read from the code: an assignment to something imported, or a call that is made only for its effect.
"""

import ast
import contextlib
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...runtime.state.snapshot import Snapshot
from ...runtime.worker.users_code import is_users

Function = ast.FunctionDef | ast.AsyncFunctionDef

# These change only what is printed, drawn, stored on disk, or how fast things run; or else their argument.
_HARMLESS = re.compile(
    r"(.*\.)?(print|super|sleep|collect|empty_cache|manual_seed(_all)?|seed|set_seed|set_grad_enabled|makedirs|mkdir"
    r"|set_num_(interop_)?threads|save|set_verbosity\w*|disable_progress_bars?"
    r"|login|\w*download\w*|urlretrieve)"
    r"|(shutil|subprocess)\..*|os\.(system|remove|rename)"
    r"|(.*\.)?(init|log|logger|logging|warnings)\..*|sys\.path\..*|.*\.__init__",
    re.IGNORECASE,
)
_SETTER = re.compile(r"(.*\.)?(set(?!attr)|register|add|enable|disable|use|install|patch|config)\w*")


class SetUpWatch:
    """Finds the side effects of `load_model()`.

    It is made just before that is called. `modules` lists the user's modules that have been imported so far.
    """

    def __init__(self, modules: Callable[[], Sequence[types.ModuleType]]) -> None:
        self._modules = modules
        self._earlier = list(modules())
        self._environment = dict(os.environ)
        self._bindings = dict(_bindings(self._earlier))
        self._contents = Snapshot(dict(self._bindings), {})
        self.variables_read: dict[str, None] = {}
        """The names of the environment variables that the user's code asked for."""

    @contextlib.contextmanager
    def watching_the_environment(self) -> Iterator[None]:
        """Notes the environment variables that the user's code reads within the block."""
        home = type(os.environ)
        usual = home.__getitem__

        def read(environment: Any, name: str) -> Any:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
                frame = frame.f_back
            if is_users(frame.f_code.co_filename):
                self.variables_read[os.fsdecode(name)] = None
            return usual(environment, name)

        home.__getitem__ = read  # type: ignore[method-assign]
        try:
            yield
        finally:
            home.__getitem__ = usual  # type: ignore[method-assign]

    def first_effect(self) -> str | None:
        """Describes a side effect, or returns None. A global's new value is none, as it is saved with the model."""
        now = dict(_bindings(self._earlier))
        for path in sorted(now.keys() | self._bindings.keys()):
            is_saved = "." not in path.partition(":")[2] and path in now and not _is_code(now[path])
            is_import = isinstance(now.get(path), types.ModuleType)
            if now.get(path, self) is not self._bindings.get(path, self) and not (is_saved or is_import):
                return f"sets {path.partition(':')[2]}"
        if changes := self._contents.changes():
            return f"changes {next(iter(changes)).partition(':')[2]}"
        for name in self.variables_read:
            if os.environ.get(name) != self._environment.get(name):
                return f"sets the environment variable {name}"
        return next(_effects_in_code(self._modules(), self._earlier), None)


def _is_code(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType | types.ModuleType)


def _bindings(modules: Sequence[types.ModuleType]) -> Iterator[tuple[str, Any]]:
    """Yields the globals of these modules, and the attributes of their classes and functions, by path."""
    homes = {module.__name__ for module in modules}
    pending = [(f"{module.__name__}:", vars(module)) for module in modules]
    seen: set[int] = set()
    while pending:
        prefix, table = pending.pop()
        for name, value in table.items():
            if name.startswith("__") and not isinstance(value, types.FunctionType):
                continue
            yield prefix + name, value
            if _is_code(value) and getattr(value, "__module__", None) in homes and id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{prefix}{name}.", vars(value)))
                yield from (
                    (f"{prefix}{name}.{key}", getattr(value, key, None)) for key in ("__defaults__", "__kwdefaults__")
                )


def _effects_in_code(modules: Sequence[types.ModuleType], earlier: Sequence[types.ModuleType]) -> Iterator[str]:
    """Describes each statement that loading reaches and that changes something outside the user's code."""
    files = [Path(str(module.__file__)) for module in modules]
    trees = {file: ast.parse(file.read_bytes()) for file in files if file.suffix == ".py"}
    own_names = {n.name for tree in trees.values() for n in ast.walk(tree) if isinstance(n, Function | ast.ClassDef)}
    for module, file in zip(modules, files, strict=True):
        # The server does not import a module that only `load_model()` imports, so its top level counts too.
        if module not in earlier and file in trees:
            statements = [node for node in trees[file].body if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign)]
            made_here = _local_names(ast.Module([*statements], []))
            yield from _effects_of(statements, made_here, own_names, file)
    compared = {Path(str(module.__file__)) for module in earlier}
    for file, function in _reached_from("load_model", trees):
        made_here = _local_names(function)
        for node in ast.walk(function):
            if isinstance(node, ast.Global) and file not in compared:
                yield f"sets {node.names[0]} ({file.name}, line {node.lineno})"
        yield from _effects_of(list(ast.walk(function)), made_here, own_names, file)


def _reached_from(start: str, trees: dict[Path, ast.Module]) -> Iterator[tuple[Path, Function]]:
    """Yields every function that `start` names, and that those name. Naming a class reaches its constructor."""
    definitions: dict[str, list[tuple[Path, Function]]] = {}
    for file, node in ((file, node) for file, tree in trees.items() for node in ast.walk(tree)):
        if isinstance(node, Function) and not node.name.startswith("__"):
            definitions.setdefault(node.name, []).append((file, node))
        elif isinstance(node, ast.ClassDef):
            constructors = [n for n in node.body if isinstance(n, Function) and n.name.endswith(("init__", "new__"))]
            definitions.setdefault(node.name, []).extend((file, constructor) for constructor in constructors)
    pending = [start]
    while pending:
        for file, function in definitions.pop(pending.pop(), ()):
            yield file, function
            pending += [getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(function)]


def _local_names(scope: ast.AST) -> set[str]:
    """Returns a scope's own variables, less aliases of something outside, such as `flags = torch.backends.cudnn`."""
    nodes = list(ast.walk(scope))
    names = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Attribute) and _root(node.value) not in names:
            names -= {target.id for target in node.targets if isinstance(target, ast.Name)}
    return names


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _effects_of(nodes: Sequence[ast.AST], local: set[str], own_names: set[str], file: Path) -> Iterator[str]:
    inside = {*local, None, "super"}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete):
            members = [part for part in ast.walk(node) if isinstance(part, ast.Attribute | ast.Subscript)]
            for target in members:
                if not isinstance(target.ctx, ast.Load) and _root(target) not in inside:
                    yield f"sets {ast.unparse(target)} ({file.name}, line {node.lineno})"
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call) and _root(call) not in inside:
            name = ast.unparse(call.func)
            acts_on_a_local = bool(call.args) and _root(call.args[0]) in local and not _SETTER.fullmatch(name)
            if not (name in own_names or _HARMLESS.fullmatch(name) or (acts_on_a_local and _is_function(call))):
                yield f"calls {name}() ({file.name}, line {node.lineno})"


def _is_function(call: ast.Call) -> bool:
    """Tells a call of a function from one of a container's method, which keeps its argument."""
    return getattr(call.func, "attr", "") not in ("append", "extend", "insert", "update", "setdefault", "put")
