"""A small GPT-2 through its own generate(), with Transformers' cache. Rows end at different steps."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def load_model():
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 12, "n_positions": 64, "initializer_range": 0.5}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1, pad_token_id=0))


def run(model, ids):
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, do_sample=False)


def sample_inputs():
    return [torch.randint(2, 12, (1, 2)), torch.randint(2, 12, (2, 6))]


def requests():
    return [{"ids": torch.randint(2, 12, (1, 4))} for _ in range(24)] + [{"ids": torch.randint(2, 12, (3, 5))}]


EXPECT = {"layout": "glue", "graphs": 2}
