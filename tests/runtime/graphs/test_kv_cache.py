"""A cache grows in place, and no tensor that was handed out ever changes."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

from aitune_triton.runtime.graphs.finite import names_not_finite
from aitune_triton.runtime.graphs.kv_cache import CacheAppender, stack_of, with_room
from aitune_triton.runtime.specs import CACHE_ROOM


def steps(layers, value):
    """Appends one entry to each layer, and checks that the graph was given the cache, with any room after it."""
    feed = {str(number): layer for number, layer in enumerate(layers)}

    def graph(arrays):
        for name, layer in feed.items():
            np.testing.assert_array_equal(arrays[name][:, : arrays[name].shape[1] - arrays[CACHE_ROOM].item()], layer)
        return {f"{name} longer": np.full((len(t), 1, t.shape[2]), float(value), "f") for name, t in feed.items()}

    return list(CacheAppender({name: f"{name} longer" for name in feed}, list(feed)).run(graph, feed).values())


def step(cache, value):
    return steps([cache], value)[0]


def entries(cache):
    return cache[0, :, 0].tolist()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_steps_rarely_move_the_cache(mode):
    with mode():
        caches = [torch.zeros(2, 1, 2)]
        for value in range(1, 100):
            caches.append(step(caches[-1], value))
    assert len({cache.data_ptr() for cache in caches}) <= 5
    assert [entries(cache) for cache in caches] == [list(range(count)) for count in range(1, 101)]


def test_a_fork_a_crop_and_some_rows_leave_the_other_views_as_they_are():
    start = step(torch.zeros(2, 1, 2), 1)
    first = step(start, 2)
    others = [step(start, 3), step(first[:, :1], 4), step(first[:, 1:], 5), step(first[1:], 6)]
    assert list(map(entries, [first, *others])) == [[0, 1, 2], [0, 1, 3], [0, 4], [1, 2, 5], [0, 1, 2, 6]]


def test_layers_of_one_shape_share_a_buffer_and_a_change_to_one_moves_them_all():
    wide, narrow = [torch.full((1, 1, 4), number) for number in (1.0, 2.0)], torch.zeros(1, 1, 2)
    first = steps([wide[0], narrow, wide[1]], 5)
    assert stack_of(first[::2]) and not stack_of(first[:2])
    swapped, replaced = steps(first[::-1], 6), steps([first[0], first[1], -first[2]], 7)
    second = steps(first, 8)
    assert second[2].data_ptr() == first[2].data_ptr()
    assert [entries(layers[2]) for layers in (swapped, replaced, second)] == [[1, 5, 6], [-2, -5, 7], [2, 5, 8]]


def test_pickling_a_layer_does_not_write_the_others():
    layers = steps([torch.zeros(1, 100, 8)] * 20, 1)
    assert len(pickle.dumps(layers)) < 2 * sum(layer.nbytes for layer in layers)


def test_several_parts_go_after_a_cache_in_its_own_buffer():
    (start,) = with_room([[torch.zeros(1, 1, 2)]], final_length=100)
    (joined,) = with_room([[start], [torch.ones(1, 40, 2)], [torch.full((1, 50, 2), 2.0)]])
    assert (joined.data_ptr(), entries(joined)) == (start.data_ptr(), [0] + [1] * 40 + [2] * 50)


def test_nan_is_found_whether_a_step_or_the_models_code_wrote_it():
    cache = step(torch.zeros(1, 1, 2), 1)
    assert names_not_finite({"good": cache, "bad": step(cache, "nan")}) == ["bad"]
    cache[0, 0] = torch.nan
    assert names_not_finite({"written": cache}) == ["written"]


def test_a_buffer_goes_with_its_last_view():
    cache = step(torch.zeros(1, 1, 2), 1)
    buffer = weakref.ref(stack_of([cache]).buffer.array)
    gc.disable()
    try:
        del cache
        assert buffer() is None
    finally:
        gc.enable()
