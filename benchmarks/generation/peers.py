"""Other engines on the same weights, in fp32. They run in this process, so they pay for no server."""

import queue
import tempfile
import threading
from concurrent.futures import Future

from transformers import ContinuousBatchingConfig, GenerationConfig

from .model import NAME, load_model


class CTranslate2:
    """Behind a batcher that takes all the requests that wait. A row leaves its batch when it has its tokens."""

    def __init__(self, threads):
        import ctranslate2

        with tempfile.TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(NAME).convert(folder, force=True)
            self._generator = ctranslate2.Generator(folder, compute_type="float32", intra_threads=threads)
        self._tokenizer, self._waiting = load_model()["tokenizer"], queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def __call__(self, prompt, count):
        self._waiting.put((prompt, count, answer := Future()))
        return answer.result()

    def _serve(self):
        while True:
            batch = [self._waiting.get()]
            batch += [self._waiting.get() for _ in range(self._waiting.qsize())]
            prompts, counts, answers = zip(*batch, strict=True)
            for answer, text in zip(answers, self._generate(prompts, counts), strict=True):
                answer.set_result(text)

    def _generate(self, prompts, counts):
        tokens = list(map(self._tokenizer.tokenize, prompts))
        made = [0] * len(tokens)

        def has_enough(step):
            made[step.batch_id] += 1
            return made[step.batch_id] >= counts[step.batch_id]

        results = self._generator.generate_batch(
            tokens, max_length=max(counts), include_prompt_in_result=False, callback=has_enough
        )
        rows = (result.sequences_ids[0] for result in results)
        return [self._tokenizer.decode(row, skip_special_tokens=True) for row in rows]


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

    def __call__(self, prompt, count):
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
