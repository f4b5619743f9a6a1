"""The differences that are no fault, as PyTorch itself leaves the result open."""

import torch

_INTEGER_CASTS = ("byte", "char", "short", "int", "long", "to")
# Their vector kernels overflow a little before float32 does, and their scalar ones do not.
_OVERFLOW_EARLY = ("sinh", "cosh", "fmod", "remainder", "__rmod__")


def is_left_open(name, given, expected, actual):
    if expected is None or [t.shape for t in expected] != [t.shape for t in actual]:
        return False
    if name == "topk":
        return _picks_equal_values(given, expected, actual)
    if name in _INTEGER_CASTS:
        return _differs_only_out_of_range(given, expected[0], actual[0])
    if name in _OVERFLOW_EARLY:
        is_close = torch.isclose(actual[0], expected[0], 1e-3, 1e-4, equal_nan=True)
        return bool((is_close | (~expected[0].isfinite() & actual[0].isfinite())).all())
    return False


def _picks_equal_values(given, expected, actual):
    """Which of several equal values wins. Each index must still be one that holds its value, once."""
    (values, indices), source = actual, given[0] / given[1] if given[1:] else given[0]
    if not torch.equal(values, expected[0]):
        return False
    axes = [axis for axis in range(source.ndim) if indices.max() < source.shape[axis]]
    fitting = [
        axis for axis in axes if all(indices.shape[a] == source.shape[a] for a in range(source.ndim) if a != axis)
    ]
    return any(
        torch.equal(source.gather(axis, indices), values) and indices.sort(axis).values.diff(dim=axis).ne(0).all()
        for axis in fitting
    )


def _differs_only_out_of_range(given, want, got):
    """A float that the integer type cannot hold: C leaves the result undefined."""
    if not given[0].is_floating_point() or want.is_floating_point() or want.dtype == torch.bool:
        return False
    source, limits = given[0] / given[-1] if given[1:] else given[0], torch.iinfo(want.dtype)
    return bool(((want == got) | ~((source > limits.min - 1) & (source < limits.max + 1))).all())
