"""A random Llama of 1.1 billion parameters in fp32, which continues a prompt of token ids."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def load_model():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32000, num_hidden_layers=22, **sizes)).eval()


def run(model, ids):
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False, eos_token_id=None)[:, -3:]


def sample_inputs():
    return [torch.randint(3, 32000, (1, 6))]
