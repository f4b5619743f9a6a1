"""Tells how long, how high and how loud a recording is."""

import torch

api = "transcriptions"
sampling_rate = 8000


def load_model():
    return torch.nn.AdaptiveAvgPool1d(1)


def run(model, audio, language: str = "en"):
    pitch = int(torch.fft.rfft(audio, sampling_rate).abs().argmax())
    amplitude = float(2 * model(audio[None] ** 2)) ** 0.5
    return f"{language}: {len(audio) / sampling_rate:.1f} s, {pitch} Hz, {amplitude:.1f}"


def sample_inputs():
    return [torch.ones(800), torch.ones(1000)]
