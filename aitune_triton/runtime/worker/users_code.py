"""Tells the user's own code from libraries', by the file that a frame runs."""

import ast
import dis
import functools
import linecache
import sysconfig
from pathlib import Path
from types import CodeType, FrameType

_PACKAGE = Path(__file__).parents[2]


@functools.cache
def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(_PACKAGE)


@functools.cache
def is_users(file: str) -> bool:
    is_installed = {"site-packages", "dist-packages"}.intersection(Path(file).parts)
    is_standard = file.startswith("<frozen") or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return not (is_installed or is_standard or is_ours(file))


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The nearest one, from this frame outwards, within the step that is running."""
    while frame is not None and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name == "_call" and is_ours(frame.f_code.co_filename):
            return None
        frame = frame.f_back
    return frame


def place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename.rpartition('/')[2]}, line {frame.f_lineno}"


@functools.cache
def checking_lines(file: str) -> set[int]:
    """Lines that can only raise. After an error, merged requests are answered one by one."""
    return {
        line
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise))
        for line in range(node.lineno, (node.test.end_lineno or node.lineno) + 1)
    }


@functools.cache
def compares(code: CodeType) -> bool:
    """Whether it compares values, other than to raise."""
    line, harmless = code.co_firstlineno, checking_lines(code.co_filename)
    starts = dict(dis.findlinestarts(code))
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line)
        if instruction.opname == "COMPARE_OP" and line not in harmless:
            return True
    return False
