"""Small networks, and the jobs that the product's own exports of them give a backend."""

import dataclasses
import shutil

import torch
from torch import nn

import aitune_triton
from aitune_triton.tuning import proof


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.norm, self.out = (
            nn.Embedding(50, 32),
            nn.Linear(32, 96),
            nn.LayerNorm(32),
            nn.Linear(32, 32),
        )

    def forward(self, ids, mask):
        x = self.embed(ids)
        heads = (part.unflatten(2, (2, 16)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        seen = nn.functional.scaled_dot_product_attention(*heads, mask[:, None, None])
        return self.out(nn.functional.gelu(self.norm(x + seen.transpose(1, 2).flatten(2))))


def transformer():
    calls = [(torch.randint(50, (2, length)), torch.ones(2, length, dtype=torch.bool)) for length in (4, 9, 200)]
    return Attention().eval(), calls


def cnn():
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 16),
    )
    return nn.Sequential(*layers).eval(), [(torch.randn(rows, 3, 16, 16),) for rows in (1, 2)]


def backend_job(module, calls, folder, monkeypatch):
    """Tunes it for ONNX Runtime, and keeps a copy of the job."""
    jobs, run_in_child = [], proof.run_in_child

    def keep(function, job, seconds):
        source = shutil.copytree(job.source.parent, folder / "source") / job.source.name
        feeds = [shutil.copy(feed, folder / f"{number}.npz") for number, feed in enumerate(job.feeds)]
        jobs.append(dataclasses.replace(job, source=source, feeds=feeds))
        return run_in_child(function, job, seconds=seconds)

    monkeypatch.setattr(proof, "run_in_child", keep)
    aitune_triton.tune(aitune_triton.wrap(module, [""]), calls, backends="onnxruntime", device="cpu")
    (job,) = jobs
    return job
