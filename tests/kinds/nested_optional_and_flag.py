"""A dataclass and a list as inputs, one optional input, a flag, and a named tuple as the module's result."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn


@dataclass
class Scene:
    colour: torch.Tensor
    corners: list


class Parts(NamedTuple):
    whole: torch.Tensor
    extra: torch.Tensor | None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, scene, offset=None, detailed=False):
        whole = self.layer(scene.colour + scene.corners[0] - scene.corners[1])
        return Parts(whole if offset is None else whole + offset[:, None], whole.exp() if detailed else None)


def load_model():
    return Net()


def postprocess(model, parts):
    return {"whole": parts.whole, "more": {"extra": parts.extra, "halves": parts.whole.unbind(1)}}


def call(rows, with_offset, detailed):
    scene = Scene(torch.randn(rows, 3), [torch.randn(rows, 3), torch.randn(rows, 3)])
    return {"scene": scene, "detailed": detailed} | ({"offset": torch.randn(rows)} if with_offset else {})


def sample_inputs():
    return [call(2, True, False), call(3, False, True)]


def requests():
    return [call(1 + 2 * first, first, second) for first in (False, True) for second in (False, True)]


EXPECT = {"layout": "glue", "graphs": 2}
