"""Writes the `model.py` of a seed. Its `requests()` are inputs that no build sees."""

import random
import textwrap

from .parts import BLOCKS, EXTRA_OUTPUTS, OUTPUTS, STATEMENTS

_BLOCK = """
class Block{place}(nn.Module):
    def __init__(self):
        super().__init__()
        {members}

    def forward(self, h, keep):
{body}

"""

_PROGRAM = """\
import math

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, TOKENS = {width}, 30

{blocks}
class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gain = nn.Embedding(TOKENS, WIDTH), 1.0
        self.blocks = nn.ModuleList([{members}])

    def forward(self, x, ids, keep):
        h = x.float() + self.embed(ids.long())
{body}
        return {{{outputs}}}


def load_model():
    torch.manual_seed({seed})
    return Program().eval()


def call(rows, length, values=torch.randn, least_kept=1, tokens=(0, TOKENS)):
    kept = torch.randint(least_kept, length + 1, (rows, 1))
    return {{
        "x": values(rows, length, WIDTH).to(torch.{x_dtype}),
        "ids": torch.randint(*tokens, (rows, length)).to(torch.{ids_dtype}),
        "keep": (torch.arange(length) < kept).to(torch.{keep_dtype}),
    }}


def sample_inputs():
    torch.manual_seed(1)
    return [call(rows, length) for rows, length in {samples}]


def requests():
    torch.manual_seed(2)
    calls = [call(rows, length) for rows, length in {unseen}]
    for rows, length in {usual}:
        calls += [
            call(rows, length, least_kept=length),
            call(rows, length) | {{"keep": torch.zeros(rows, length, dtype=torch.{keep_dtype})}},
            call(rows, length, values=torch.zeros),
            call(rows, length, values=lambda *shape: torch.randn(shape) * 3),
            call(rows, length, values=lambda *shape: torch.randint(-20, 20, shape) / 10),
            call(rows, length, tokens=(TOKENS - 1, TOKENS + 1)),
        ]
    return calls
"""


def program(seed):
    chance = random.Random(seed)

    def filled(*texts, **names):
        n = chance.randint(2, 4)
        return [text.format(n=n, **names) for text in texts]

    count = chance.randint(1, 3)
    blocks, statements = [], []
    for place in range(count):
        members, body = filled(*chance.choice(BLOCKS))
        blocks.append(_BLOCK.format(place=place, members=members, body=textwrap.indent(body, " " * 8)))
        names = {"block": f"self.blocks[{place}]", "other": f"self.blocks[{chance.randrange(count)}]"}
        statements += filled(chance.choice(STATEMENTS), **names)
    outputs = filled(chance.choice(OUTPUTS), *chance.sample(EXTRA_OUTPUTS, chance.randint(0, 2)))
    lengths = chance.sample(range(2, 24), chance.choice((1, 2, 2, 3)))
    other_lengths = lengths * 8 if len(lengths) == 1 else [1, 2, 41, 50, *chance.choices(range(3, 40), k=4)]
    return _PROGRAM.format(
        seed=seed,
        width=chance.choice((2, 3, 5, 8)),
        blocks="".join(blocks),
        members=", ".join(f"Block{place}()" for place in range(count)),
        body=textwrap.indent("\n".join(statements), " " * 8),
        outputs=", ".join(f'"out{place}": {output}' for place, output in enumerate(outputs)),
        x_dtype=chance.choice(("float32", "float32", "float32", "float64")),
        ids_dtype=chance.choice(("int64", "int64", "int32", "uint8")),
        keep_dtype=chance.choice(("bool", "int64", "float32")),
        samples=[(chance.randint(1, 4), length) for length in lengths],
        unseen=[(chance.randint(1, 8), length) for length in other_lengths],
        usual=[(1, lengths[0]), (3, lengths[0])],
    )
