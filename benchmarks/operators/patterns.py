"""Subjects that the database lacks: what optimisers fuse, what depends on sizes, long sums, layers and writes."""

import functools
import math

import torch
from torch import nn
from torch.nn import functional as F

from .subjects import Case, Subject

ROWS, SEQUENCE, IMAGE = (3, 7), (2, 9, 4), (2, 3, 10, 13)
_LONG = 400_000


def _written(x, write):
    write(x := x + 1)
    return x


def _layer(make, *shapes):
    torch.manual_seed(0)
    return make().eval().requires_grad_(False), *shapes


def _with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def _fusions():
    return {
        "small epsilon": (lambda x: torch.log(x.softmax(1) + 1e-9), ROWS),
        "epsilon in a norm": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12), ROWS),
        "epsilon taken away": (lambda x: (x - 1e-9) * 1e9, ROWS),
        "factor near one": (lambda x: (x * 1.000005 > x, x / 0.999995 > x), ROWS),
        "crossed bounds": (
            lambda x: (x.clamp(min=2).clamp(max=1), x.clamp(0, 1).clamp(2, 3), x.clamp(-3, -1).relu()),
            ROWS,
        ),
        "shared bounds": (lambda x: (x.clamp(min=0).clamp(max=1), x.clamp(min=-2).clamp(max=3)), ROWS),
        "relu then clip": (lambda x: (x.relu().clamp(-2, -1), x.relu().clamp(-1, 2)), ROWS),
        "zeros then max pool": (lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3), IMAGE),
        "zeros then average": (lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1, 1, count_include_pad=False), IMAGE),
        "round trip of casts": (lambda x: (x.clamp(-99, 99).long().float(), x.half().float(), x.bool().float()), ROWS),
        "reciprocal times": (lambda x, y: 1 / x * y, ROWS, ROWS),
        "log of sigmoid": (lambda x: torch.log(x.sigmoid() + 1e-12), ROWS),
        "log of softmax": (lambda x: x.clamp(-30, 30).softmax(1).log(), ROWS),
        "small differences": (lambda x: (torch.expm1(x) / x, torch.log1p(x.abs()) / x), ROWS),
        "norm by hand": (lambda x: (x - (m := x.mean(-1, True))) / ((x - m).pow(2).mean(-1, True) + 1e-9).sqrt(), ROWS),
        "nearly gelu": (lambda x: x * 0.5 * (1 + torch.erf(x / 1.4)), ROWS),
        "whole scatter": (lambda x, y: x.index_put((torch.arange(3),), y, accumulate=True), ROWS, ROWS),
        "uneven halves": (lambda x: (x[:, :3] + 1, x[:, 3:] + 1), ROWS),
        "softplus tail": (lambda x: F.softplus(x.clamp(min=-60)).log(), ROWS),
    }


def _sized():
    patterns = {
        "share of a length": (lambda x: x[:, : math.ceil(x.shape[1] * 0.3)] + math.floor(x.shape[1] * 0.7), (2, 10)),
        "negative quotient": (lambda x: x + (3 - x.shape[1]) // 2 + (3 - x.shape[1]) % 4, ROWS),
        "float range": (lambda x: x + torch.arange(0, x.shape[1], 0.1).sum(), ROWS),
        "spaced points": (lambda x: x + torch.linspace(0, 1, x.shape[1]), ROWS),
        "chunks": (lambda x: [part + 1 for part in x.chunk(2, 1)], ROWS),
        "roll": (lambda x: x.roll((5, -12), (0, 1)), ROWS),
        "antialias": (lambda x: F.interpolate(x, (6, 7), mode="bilinear", antialias=True), IMAGE),
        "cubic antialias": (lambda x: F.interpolate(x, (6, 7), mode="bicubic", antialias=True), IMAGE),
        "adaptive average": (lambda x: F.adaptive_avg_pool2d(x, (1, 1)) + F.adaptive_avg_pool2d(x, (3, 4)), IMAGE),
    }
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        for options in ({"size": (14, 1)}, {"scale_factor": 0.7}, {"scale_factor": 2}, {"scale_factor": 0.5}):
            patterns[f"resize {mode} {options}"] = (functools.partial(F.interpolate, mode=mode, **options), IMAGE)
    for pool in (F.max_pool2d, F.avg_pool2d):
        for kernel, stride, padding in ((2, 2, 0), (3, 2, 1), (2, 3, 1)):
            function = functools.partial(pool, kernel_size=kernel, stride=stride, padding=padding, ceil_mode=True)
            patterns[f"{pool.__name__} rounding up {kernel, stride, padding}"] = (function, IMAGE)
    return patterns


def _long():
    reductions = {
        "sum": lambda x, axis: x.sum(axis),
        "mean": lambda x, axis: x.mean(axis),
        "cumsum": lambda x, axis: x.cumsum(axis).select(axis, -1),
        "var": lambda x, axis: x.var(axis),
        "norm": lambda x, axis: x.norm(dim=axis),
        "softmax": lambda x, axis: x.softmax(axis).select(axis, 0) * _LONG,
        "layer_norm": lambda x, axis: F.layer_norm(x.movedim(axis, -1), (_LONG,))[:, :4],
        "group_norm": lambda x, axis: F.group_norm(x.movedim(axis, -1)[None], 2)[..., :4],
        "logsumexp": lambda x, axis: x.logsumexp(axis),
    }

    def repeated(x, reduce):
        rows = x.repeat(1, _LONG // x.shape[1])
        return reduce(rows, 1), reduce(x.T.repeat(_LONG // x.shape[1], 1), 0)

    return {f"long {name}": (functools.partial(repeated, reduce=reduce), (2, 4)) for name, reduce in reductions.items()}


def _layers_and_writes():
    return {
        "LSTM": _layer(lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), SEQUENCE),
        "GRU": _layer(lambda: nn.GRU(4, 3), SEQUENCE),
        "encoder layer": _layer(lambda: nn.TransformerEncoderLayer(4, 2, 8), SEQUENCE),
        "convolution block": _layer(
            lambda: nn.Sequential(
                nn.ZeroPad2d(1), nn.Conv2d(3, 4, 3), _with_statistics(nn.BatchNorm2d(4)), nn.ReLU6(), nn.Dropout()
            ),
            IMAGE,
        ),
        "same padding": _layer(lambda: nn.Conv2d(3, 2, (2, 3), padding="same", dilation=(1, 2)), IMAGE),
        "weight norm": _layer(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(7, 2)), ROWS),
        "write a slice": (lambda x: _written(x, lambda y: y[:, 1::2].copy_(y[:, :1] * 2)), ROWS),
        "write where": (lambda x: _written(x, lambda y: y.__setitem__(y > 0, 0.5)), ROWS),
        "write at places": (lambda x: _written(x, lambda y: y.__setitem__((slice(None), [2, 0]), y[:, :2] + 1)), ROWS),
        "write a diagonal": (lambda x: _written(x, lambda y: y.fill_diagonal_(2)), (4, 4)),
        "write with rounding": (lambda x: _written(x, lambda y: y.div_(0.1, rounding_mode="floor")), ROWS),
        "constants and copies": (
            lambda x: x.detach().type_as(x).to(x.device) + torch.tensor([1.0]).swapaxes(0, 0),
            ROWS,
        ),
        "operators on masks": (lambda x: (~(x > 0) & (x < 1) | (x > 2) ^ (x < -1)).float(), ROWS),
    }


def pattern_subjects():
    for patterns, sized_cases in ((_fusions(), 0), (_sized(), 1), (_long(), 0), (_layers_and_writes(), 0)):
        for name, (function, *shapes) in patterns.items():
            cases = functools.partial(_cases, name, function, shapes)
            yield Subject(f"pattern: {name}", torch.float32, cases, sized_cases=sized_cases)


def _cases(name, function, shapes):
    return [Case(function, [torch.randn(shape) for shape in shapes], name)]
