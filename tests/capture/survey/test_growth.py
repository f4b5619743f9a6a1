import numpy as np

from aitune_triton.capture.survey.growth import Direction, grow

LENGTH = Direction("the length", 20, lambda size, rows: {"x": np.zeros((rows, size), "b")})


def grown(limit):
    (growth,) = grow([LENGTH], lambda request: request if request["x"].shape[1] <= limit else None)
    return [request["x"].shape for _, request in growth.requests], growth.limit


def test_the_models_own_limit_is_found_exactly():
    limit = "In PyTorch, a sample with the length grown to {} works, and at {} fails."
    assert grown(300) == ([(1, 80), (1, 300), (2, 300)], limit.format(300, 301))
    assert grown(20) == ([], limit.format(20, 21))


def test_without_a_limit_growth_ends_at_a_ceiling():
    assert grown(10**9) == ([(1, 80), (1, 320), (1, 640), (1, 1280), (2, 1280)], None)
