"""Returns random letters, all at once, and gives no reason for finishing."""

import torch

api = "completions"


def load_model():
    return torch.nn.Embedding(100, 26)


def run(model, prompt: str, max_tokens: int = 4):
    letters = (model(torch.tensor([len(prompt)])) + 3 * torch.randn(min(max_tokens, 5), 26)).argmax(1)
    return {"text": bytes((letters + ord("a")).tolist()).decode(), "completion_tokens": len(letters)}


def sample_inputs():
    return [{"prompt": "Once"}]
