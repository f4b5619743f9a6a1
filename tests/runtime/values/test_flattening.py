import collections
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aitune_triton.runtime.values.calls import flatten_call, rebuild_call
from aitune_triton.runtime.values.class_names import ClassTable
from aitune_triton.runtime.values.limits import MAX_NESTING, MAX_TENSORS
from aitune_triton.runtime.values.tree import NotFlattenableError

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


tensors = st.builds(
    lambda shape, dtype: torch.randint(2, shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.float16, torch.int64, torch.bool]),
)
values = st.recursive(
    tensors | st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=3) | st.integers(0, 3), inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.builds(Frozen, inner)
        | st.builds(Slotted, inner)
    ),
    max_leaves=12,
)


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), plain(value.value) if isinstance(value, Frozen | Slotted) else value


def round_trip(arguments):
    classes = ClassTable()
    flat = flatten_call(arguments, classes)
    return rebuild_call(flat.signature, flat.parts.tensors, flat.parts.numbers, classes)


@given(st.dictionaries(st.sampled_from("abc"), values))
def test_a_call_is_rebuilt_with_its_types_and_values(arguments):
    assert plain(round_trip(arguments)) == plain(arguments)


@given(values)
def test_a_rebuilt_call_has_the_same_signature(value):
    classes = ClassTable()
    signatures = {flatten_call(call, classes).signature for call in ({"x": value}, round_trip({"x": value}))}
    assert len(signatures) == 1


def test_sizes_share_a_signature_but_ranks_and_dtypes_do_not():
    calls = [torch.ones(2, 3), torch.ones(5, 7), torch.ones(2), torch.ones(2, 3).long()]
    first, *others = (flatten_call({"x": x}, ClassTable()).signature for x in calls)
    assert [other == first for other in others] == [True, False, False]


def test_what_was_one_object_stays_one():
    shared = [torch.ones(1)]
    rebuilt = round_trip({"a": shared, "b": shared})
    assert rebuilt["a"] is rebuilt["b"]


def test_nesting_and_tensor_count_have_limits():
    deep = torch.ones(1)
    for _ in range(MAX_NESTING + 1):
        deep = [deep]
    for value, limit in ((deep, MAX_NESTING), ([torch.ones(1) for _ in range(MAX_TENSORS + 1)], MAX_TENSORS)):
        with pytest.raises(NotFlattenableError, match=str(limit)):
            flatten_call({"x": value}, ClassTable())
