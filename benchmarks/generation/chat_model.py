"""A question to a streamed answer, through SmolLM2-135M-Instruct and its chat template."""

import threading

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model():
    # The checkpoint is in bfloat16, which ONNX Runtime cannot run on a CPU.
    chat = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return {"tokenizer": AutoTokenizer.from_pretrained(NAME), "chat": chat}


def run(model, question, max_new_tokens):
    tokenizer, conversation = model["tokenizer"], [{"role": "user", "content": question}]
    tokens = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "streamer": streamer}
    threading.Thread(target=model["chat"].generate, kwargs={**tokens, **options}).start()
    for text in streamer:
        yield {"text": text}


def sample_inputs():
    return [
        {"question": "Why is the sky blue?", "max_new_tokens": 12},
        {"question": "How do I keep bread from going stale when the weather is warm?", "max_new_tokens": 6},
    ]
