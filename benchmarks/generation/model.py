"""distilgpt2's own generate(), for as many greedy tokens as each request asks."""

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"


def load_model():
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return {"tokenizer": tokenizer, "gpt": AutoModelForCausalLM.from_pretrained(NAME)}


def run(model, prompt, max_new_tokens):
    tokenizer = model["tokenizer"]
    tokens = tokenizer(prompt, padding=True, return_tensors="pt")
    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    made = model["gpt"].generate(**tokens, **options)
    return {"text": tokenizer.batch_decode(made[:, tokens["input_ids"].shape[1] :], skip_special_tokens=True)}


def sample_inputs():
    return [
        (["The train left"], 8),
        (["When the rain stopped, we", "A good way to learn a new language is to"], 14),
        (["The committee met on Tuesday to discuss the budget, and after three hours of debate it decided"], 20),
    ]
