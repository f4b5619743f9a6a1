"""A peer that has a scheduler of its own. It runs in this process, so it pays for no server."""

import threading
from concurrent.futures import Future

from transformers import ContinuousBatchingConfig, GenerationConfig

from .model import load_model


class TransformersBatching:
    """Transformers' own continuous batching, with its paged cache."""

    def __init__(self):
        model = load_model()
        self._tokenizer, self._answers, self._lock = model["tokenizer"], {}, threading.Lock()
        self._manager = model["gpt"].init_continuous_batching(
            GenerationConfig(do_sample=False, eos_token_id=self._tokenizer.eos_token_id),
            ContinuousBatchingConfig(page_size=32, num_blocks=256, max_batch_tokens=512, allow_block_sharing=False),
        )
        self._manager.start()
        threading.Thread(target=self._deliver, daemon=True).start()

    def __call__(self, request):
        prompt, count = request["prompt"].item().decode(), int(request["max_new_tokens"])
        with self._lock:
            name = self._manager.add_request(self._tokenizer.encode(prompt), max_new_tokens=count)
            answer = self._answers[name] = Future()
        return self._tokenizer.decode(answer.result(timeout=120), skip_special_tokens=True)

    def stop(self):
        self._manager.stop()

    def _deliver(self):
        for result in self._manager:
            with self._lock:
                self._answers.pop(result.request_id).set_result(result.generated_tokens)
