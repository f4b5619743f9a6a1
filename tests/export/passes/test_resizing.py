from torch.nn import functional as F

from tests.support.operators import assert_at_widths


def test_a_nearest_resize_picks_pytorchs_pixel_at_every_width():
    assert_at_widths(lambda x: F.interpolate(x, size=(2, 224)), (1, 1, 2, 100), range(100, 301))


def test_a_scale_gives_pytorchs_size_at_every_width():
    assert_at_widths(lambda x: F.interpolate(x, scale_factor=0.7, mode="linear"), (1, 2, 9), range(2, 200))
