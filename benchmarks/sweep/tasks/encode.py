"""Token ids to hidden states."""

import os

import transformers
from tiny import tiny_model, token_samples


def load_model():
    return tiny_model(transformers.AutoModel, os.environ["ARCHITECTURE"])


def run(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask).last_hidden_state


def sample_inputs():
    return token_samples(pads_left=False)
