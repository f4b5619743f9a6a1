"""Recognises code that fills each row into a template and hands the list to a library, as for a prompt:

    prompts = [f"translate: {line}" for line in text]
    tokens = tokenizer(prompts, padding=True, return_tensors="pt")

Each item depends on its own row alone, and no other Python sees the list, so such code may be merged.
"""

import ast
import functools
import linecache
from types import CodeType, FrameType

from ...runtime.worker.users_code import is_users

_IN_A_TEMPLATE = (
    *(ast.JoinedStr, ast.FormattedValue, ast.Constant, ast.Name, ast.Load, ast.Attribute, ast.Subscript, ast.Slice),
    *(ast.List, ast.Tuple, ast.Dict, ast.BinOp, ast.Add, ast.Call, ast.keyword),
)
_IN_A_CALLEE = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)


def library_given_the_templates(frame: FrameType) -> CodeType | None:
    """For a frame that starts to iterate over rows: the library function that gets the result, if this is such code."""
    if (callee := _callee_of_templates(frame.f_code.co_filename, frame.f_lineno)) is None:
        return None
    try:
        function = eval(compile(ast.Expression(callee), "<callee>", "eval"), frame.f_globals, frame.f_locals)
    except NameError:  # It is assigned later.
        return None
    code: CodeType | None = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return None if code is None or is_users(code.co_filename) else code


@functools.cache
def _callee_of_templates(file: str, line: int) -> ast.expr | None:
    tree = ast.parse("".join(linecache.getlines(file)))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and _spans(node, line)]
    if not functions:
        return None
    function = functions[-1]
    statement = [node for node in ast.walk(function) if isinstance(node, ast.stmt) and _spans(node, line)][-1]
    loops = [node for node in ast.walk(statement) if isinstance(node, ast.comprehension | ast.Starred)]
    made = next((node for node in ast.walk(statement) if isinstance(node, ast.ListComp)), None)
    if made is None or len(loops) != 1 or not _is_a_template(made):
        return None
    if len(_mentions(statement, ast.unparse(made.generators[0].iter))) != 1:
        return None
    uses: list[ast.expr] = [made]
    if isinstance(statement, ast.Assign) and statement.value is made:
        uses = [
            node for node in _mentions(function, ast.unparse(statement.targets[0])) if node not in statement.targets
        ]
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and _takes(node, uses)]
    is_plain = len(uses) == len(calls) == 1 and all(isinstance(node, _IN_A_CALLEE) for node in ast.walk(calls[0].func))
    return calls[0].func if is_plain else None


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _mentions(scope: ast.AST, name: str) -> list[ast.expr]:
    return [node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.id == name]


def _takes(call: ast.Call, arguments: list[ast.expr]) -> bool:
    return any(given in arguments for given in (*call.args, *(keyword.value for keyword in call.keywords)))


def _is_a_template(made: ast.ListComp) -> bool:
    """It calls nothing but the methods of its own row, or of a literal."""
    (loop,) = made.generators
    nodes = list(ast.walk(made.elt))
    owners = [getattr(node.func, "value", None) for node in nodes if isinstance(node, ast.Call)]
    is_own = all(
        isinstance(owner, ast.Constant | ast.Call) or (owner and ast.unparse(owner) == ast.unparse(loop.target))
        for owner in owners
    )
    return not loop.ifs and is_own and all(isinstance(node, _IN_A_TEMPLATE) for node in nodes)
