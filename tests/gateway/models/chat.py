"""Streams one letter a token. The first letters depend on all that it was sent."""

import json
import pathlib
import time
import zlib

import torch

from aitune_triton import RefusedError

api = "chat"


def load_model():
    return torch.nn.Embedding(1000, 26)


def run(model, messages: list[dict], max_tokens: int = 12, temperature: float = 0.0, stop: list[str] | None = None):
    content = messages[-1]["content"]
    if len(content) > 500:
        raise RefusedError("the prompt is past the context")
    token, reason = zlib.crc32(json.dumps([messages, temperature], sort_keys=True).encode()) % 1000, "length"
    for made in range(1, max_tokens + 1):
        letter = chr(ord("a") + int(model(torch.tensor([token])).argmax()))
        if letter in (stop or ()):
            reason = "stop"
            break
        yield {"text": letter}
        token = (7 * token + made) % 1000
        if content == "fail":
            raise ValueError("it broke")
        if content.startswith("/"):
            pathlib.Path(content).write_text(str(made))
            time.sleep(0.02)
    yield {"prompt_tokens": len(messages), "completion_tokens": made, "finish_reason": reason}


def sample_inputs():
    return [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}]
