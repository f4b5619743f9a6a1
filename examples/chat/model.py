"""A question to an answer, through SmolLM2-135M-Instruct and its chat template."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model():
    # The checkpoint is in bfloat16, which ONNX Runtime cannot run on a CPU.
    chat = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return {"tokenizer": AutoTokenizer.from_pretrained(NAME, padding_side="left"), "chat": chat}


def run(model, question):
    tokenizer = model["tokenizer"]
    conversations = [[{"role": "user", "content": text}] for text in question]
    tokens = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, padding=True, return_tensors="pt")
    made = model["chat"].generate(**tokens, max_new_tokens=16, do_sample=False)
    return {"answer": tokenizer.batch_decode(made[:, tokens["input_ids"].shape[1] :], skip_special_tokens=True)}


def sample_inputs():
    return [
        {"question": ["Why is the sky blue?"]},
        {"question": ["Name a river in Spain.", "How do I keep bread from going stale when the weather is warm?"]},
    ]
