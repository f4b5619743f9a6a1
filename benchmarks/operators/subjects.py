"""What is tried: each entry of PyTorch's operator database, in each dtype that it takes."""

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

DTYPES = (torch.float32, torch.int64, torch.bool)
_SAMPLES_READ, _MAX_ELEMENTS = 300, 20_000
_MAX_CASES = {torch.float32: 5, torch.int64: 3, torch.bool: 2}
_NUMBERS = {torch.float32: (0.1, -3, 0.5), torch.int64: (-3, 1.5, 2**33 + 1), torch.bool: (2,)}
# Their results are unspecified, or depend on how memory is laid out.
_NOT_FUNCTIONS_OF_VALUES = ("empty", "new_empty", "resize_", "jiterator", "_unsafe", "to_sparse", "sparse.")


@dataclass(frozen=True)
class Case:
    """One call of an operator, as a function of its tensors."""

    function: Callable
    tensors: Sequence[torch.Tensor]
    text: str = ""


@dataclass(frozen=True)
class Subject:
    """An operator in one dtype."""

    name: str
    dtype: torch.dtype
    cases: Callable[[], list[Case]]
    is_pointwise: bool = False
    sized_cases: int = 0
    """How many of its cases are also exported with their sizes left open."""

    @property
    def title(self):
        return f"{self.name} {str(self.dtype).removeprefix('torch.')}"


def database_subjects():
    for entry, dtype in itertools.product(op_db, DTYPES):
        if dtype in entry.supported_dtypes("cpu") and not entry.name.startswith(_NOT_FUNCTIONS_OF_VALUES):
            is_pointwise = isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)
            cases = functools.partial(_cases, entry, dtype, is_pointwise)
            yield Subject(
                entry.full_name, dtype, cases, is_pointwise, int(dtype.is_floating_point and not is_pointwise)
            )


def _cases(entry, dtype, is_pointwise):
    samples = itertools.islice(entry.sample_inputs("cpu", dtype, set_seed=False), _SAMPLES_READ)
    calls = [(sample.input, *sample.args, sample.kwargs) for sample in samples]
    if is_pointwise:
        calls = _pointwise_calls(entry, dtype, calls)
    found = [case for call in calls if (case := _as_case(entry.op, call))]
    return _most_different(found, 5 if is_pointwise else _MAX_CASES[dtype])


def _pointwise_calls(entry, dtype, calls):
    """Their samples differ mostly in shape. One shape is enough; plain numbers and mixed dtypes matter more."""

    def reshaped(value):
        is_tensor = isinstance(value, torch.Tensor) and value.numel()
        return value.flatten()[torch.arange(17 * 19) % value.numel()].reshape(17, 19) if is_tensor else value

    calls = [pytree.tree_map(reshaped, call) for call in calls]
    if isinstance(entry, BinaryUfuncInfo):
        left, *_, options = calls[0]
        # PyTorch takes a step for each degree of a polynomial.
        numbers = [n for n in _NUMBERS[dtype] if n < 10 or "polynomial" not in entry.name]
        calls += [(left, number, options) for number in numbers]
        calls += [(left, left.float() + 0.5, options)] if dtype == torch.int64 else []
    return calls


def _as_case(operator, call):
    leaves, structure = pytree.tree_flatten(call, is_leaf=lambda value: isinstance(value, torch.Size))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[place] for place in places]
    if not all(t.layout == torch.strided and not t.is_complex() and 0 < t.numel() <= _MAX_ELEMENTS for t in tensors):
        return None

    def rebuilt(given):
        replaced = dict(zip(places, given, strict=True))
        return pytree.tree_unflatten([replaced.get(place, leaf) for place, leaf in enumerate(leaves)], structure)

    def function(*given):
        *args, kwargs = rebuilt(given)
        return operator(*args, **kwargs)

    text = repr(rebuilt([f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors])).replace("'", "")
    return Case(function, [tensor.detach().contiguous().clone() for tensor in tensors], text)


def _most_different(cases, most):
    """Each next one has the most arguments that none before it had."""
    cases = list({case.text: case for case in cases}.values())
    random.shuffle(cases)
    chosen, seen = [], set()

    def words(case):
        return set(enumerate(part for part in case.text.split(", ") if "[" not in part and "]" not in part))

    while cases and len(chosen) < most:
        best = max(cases, key=lambda case: (len(words(case) - seen), all(t.ndim for t in case.tensors)))
        chosen.append(best)
        seen |= words(best)
        cases = [case for case in cases if case is not best]
    return chosen
