"""A random Llama of two layers, 64 wide."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def load_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 8192}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 128, "eos_token_id": None, "pad_token_id": 0}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, **tokens, initializer_range=0.2)).eval()


def run(model, ids):
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)[:, -4:]


def sample_inputs():
    return [torch.randint(1, 128, (1, length)) for length in (5, 12)]
