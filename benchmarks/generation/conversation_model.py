"""A conversation, as JSON, to a streamed reply of exactly so many tokens, through SmolLM2-135M-Instruct."""

import json
import threading

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model():
    chat = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return {"tokenizer": AutoTokenizer.from_pretrained(NAME), "chat": chat}


def run(model, conversation, count):
    tokenizer = model["tokenizer"]
    tokens = tokenizer.apply_chat_template(json.loads(conversation), add_generation_prompt=True, return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "streamer": streamer}
    threading.Thread(target=model["chat"].generate, kwargs={**tokens, **options}).start()
    for text in streamer:
        yield {"text": text}


def sample_inputs():
    questions = {"Why is the sky blue?": 6, "How do I keep bread from going stale when the weather is warm?": 4}
    return [(json.dumps([{"role": "user", "content": question}]), count) for question, count in questions.items()]
