import torch

from tests.support.operators import served


def test_a_fourier_transform_of_a_constant_has_one_peak():
    spectrum = served(lambda x: torch.view_as_real(torch.fft.rfft(x)), torch.full((31,), 1000.0))
    assert spectrum[0, 0] == 31000
    assert spectrum[1:].abs().max() < 1e-4
