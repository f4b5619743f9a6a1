"""An encoder, then greedy decoding."""

import os

import transformers
from tiny import tiny_model, token_samples


def load_model():
    return tiny_model(transformers.AutoModelForSeq2SeqLM, os.environ["ARCHITECTURE"])


def run(model, ids, mask):
    made = model.generate(input_ids=ids, attention_mask=mask, min_new_tokens=4, max_new_tokens=4, do_sample=False)
    return made[:, -4:]


def sample_inputs():
    return token_samples(pads_left=False)
