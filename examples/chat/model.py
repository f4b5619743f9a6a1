"""Streams the reply to a conversation, with OpenAI's usual options."""

import queue
import threading
from typing import TypedDict

import numpy as np
import torch
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoTokenizer

from aitune_triton import RefusedError

api = "chat"

CONTEXT = 8192  # The most tokens of a prompt and its reply together.


class Message(TypedDict):
    role: str
    content: str


def load_model(checkpoint="HuggingFaceTB/SmolLM2-135M-Instruct"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return {
        "tokenizer": AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False),
        "lm": AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, trust_remote_code=False).to(device),
    }


def run(
    model,
    messages: list[Message],
    max_tokens: int | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop: list[str] | None = None,
):
    tokenizer, lm, stop = model["tokenizer"], model["lm"], stop or []
    if not (0 <= temperature <= 2 and 0 <= top_p <= 1 and all(stop)):
        raise RefusedError("'temperature' must be from 0 to 2, 'top_p' from 0 to 1, and no 'stop' may be empty")
    try:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    except (TemplateError, ValueError) as error:
        raise RefusedError(f"the chat template refuses input 'messages': {error}") from None
    length = inputs["input_ids"].shape[1]
    if not 0 < length < CONTEXT:
        raise RefusedError(f"input 'messages' has {length} tokens; the model's context takes 1 to {CONTEXT - 1}")
    max_tokens = CONTEXT - length if max_tokens is None else max_tokens
    if not 0 < max_tokens <= CONTEXT - length:
        raise RefusedError(f"'max_tokens' must be from 1 to {CONTEXT - length}, which is what is left of the context")
    sampling = {"temperature": temperature, "top_p": top_p} if temperature > 1e-5 else {}

    inputs = inputs.to(lm.device)
    reply, sent, stops_at = [], 0, []
    for token in generate(lm, **inputs, max_new_tokens=max_tokens, do_sample=bool(sampling), **sampling):
        reply.append(token)
        text = tokenizer.decode(reply, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if stops_at := [text.index(string) for string in stop if string in text]:
            text = text[: min(stops_at)]
            break
        # Hold back half a character, and what may turn out to be the start of a stop string.
        certain = len(text.rstrip("\ufffd")) - max(map(len, stop), default=1) + 1
        if certain > sent:
            yield {"text": text[sent:certain]}
            sent = certain
    has_ended = stops_at or np.isin(reply[-1], lm.generation_config.eos_token_id)
    reason = "stop" if has_ended else "length"
    yield {"text": text[sent:], "prompt_tokens": length, "completion_tokens": len(reply), "finish_reason": reason}


def generate(lm, **options):
    """Runs `lm.generate()` in a thread, and yields each token as it is made."""
    made, unwanted = queue.Queue(), threading.Event()

    def on_token(tokens, scores):
        made.put(tokens[0, -1].item())
        return torch.tensor([unwanted.is_set()], device=tokens.device)

    def work():
        try:
            lm.generate(**options, num_beams=1, stopping_criteria=[on_token])
            made.put(None)
        except BaseException as error:
            made.put(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        for item in iter(made.get, None):
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        unwanted.set()
        thread.join()


def sample_inputs():
    """Stands in for your traffic: the build measures with these, so make them like it."""
    short = [{"role": "user", "content": "Why do leaves turn red?"}]
    long = [{"role": "user", "content": "My bicycle's chain slips whenever I ride uphill. What should I check first?"}]
    return [
        {"messages": short, "max_tokens": 10, "temperature": 0},
        {"messages": long, "max_tokens": 5, "temperature": 0},
    ]
