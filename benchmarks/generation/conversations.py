"""Long prompts and conversations. Each way gets the same ones, and no round repeats a prompt of an earlier one."""

import contextlib
import functools
import itertools
import json
import random
import re
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
from huggingface_hub.constants import HF_HUB_CACHE
from transformers import AutoTokenizer

from aitune_triton.host.machine import hardware
from aitune_triton.records.manifest import read_versions
from aitune_triton.server.lifetime import running_server
from benchmarks.by_hand.repositories import write_generators
from benchmarks.served import spread
from benchmarks.workloads import WORK, build

from .conversation_model import NAME
from .llama_cpp import serving_llama_cpp

MODEL = Path(__file__).with_name("conversation_model.py")
_LLAMA_CPP = "llama.cpp"
_WAYS = ("eager", "ctranslate2", "onnxruntime_genai", "ours", _LLAMA_CPP)
_INPUTS = {"conversation": ("STRING", [1]), "count": ("INT64", [1])}
_TOKENS_OF_A_MESSAGE, _TOKENS_OF_THE_REPLYS_START = 5, 4
"""What the chat template adds."""


@dataclass(frozen=True)
class Workload:
    """Its clients share one system prompt, and resend their history. The sizes are in tokens."""

    clients: int
    turns: int
    system: int
    question: int
    reply: int


WORKLOADS = {
    "short": Workload(1, 1, 10, 20, 96),
    "long": Workload(1, 1, 10, 1786, 96),
    "four-long": Workload(4, 1, 10, 886, 48),
    "turns": Workload(1, 6, 700, 50, 32),
    "four-turns": Workload(4, 3, 700, 50, 32),
}


@dataclass(frozen=True)
class Reply:
    text: str
    waits: list[float]
    """The seconds before each response."""


@functools.cache
def _known_words():
    """Those of Python's language reference that are one token each."""
    tokenizer, words = AutoTokenizer.from_pretrained(NAME), re.findall(r"\b[a-z]+\b", " ".join(topics.values()))
    single = {word for word in set(words) if len(tokenizer.tokenize(f" {word}")) == 1}
    return [word for word in words if word in single]


def message(role, tokens, draw):
    words, count = _known_words(), tokens - _TOKENS_OF_A_MESSAGE
    start = draw.randrange(len(words) - count)
    first = draw.choice(words)  # The reference repeats itself.
    return {"role": role, "content": " ".join([first, *words[start : start + count - 1]])}


def ask(entry, client, conversation, count):
    request = {"conversation": np.array(json.dumps(conversation).encode(), object), "count": np.array(count)}
    moments, parts = [time.perf_counter()], []
    for response in entry.stream(request) if entry.interface.streams else [entry.send(client, request)]:
        moments.append(time.perf_counter())
        parts.append(response["text"].item())
    return Reply(b"".join(parts).decode(), [later - earlier for earlier, later in itertools.pairwise(moments)])


def ask_in_one_piece(reply, conversation, count):
    return Reply(reply(conversation, count), [])


def converse(way, workload, seed):
    """Returns the seconds that all clients take, and their replies."""
    draw = random.Random(seed)
    system = message("system", workload.system, draw)
    scripts = [
        [message("user", workload.question, draw) for _ in range(workload.turns)] for _ in range(workload.clients)
    ]

    def talk(questions):
        history, replies = [system], []
        for question in questions:
            replies.append(way([*history, question], workload.reply))
            history += [question, {"role": "assistant", "content": replies[-1].text}]
        return replies

    start = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as pool:
        replies = list(itertools.chain.from_iterable(pool.map(talk, scripts)))
    return time.perf_counter() - start, replies


def compare(name, ways, rounds):
    seconds, replies = {way: [] for way in ways}, {way: [] for way in ways}
    for number in range(rounds):
        for way in list(ways)[:: -1 if number % 2 else 1]:
            taken, own = converse(ways[way], WORKLOADS[name], f"{name} {number}")
            seconds[way].append(taken)
            replies[way] += own
    for way, own in replies.items():
        cells = [name, way, f"{statistics.median(seconds[way]):.1f}", "", "", "", ""]
        if "eager" in ways:
            equal = sum(mine.text == eagers.text for mine, eagers in zip(own, replies["eager"], strict=True))
            cells[3:5] = spread(np.divide(seconds["eager"], seconds[way])), f"{equal} of {len(own)}"
        if gaps := [gap for reply in own for gap in reply.waits[1:]]:
            cells[5:] = f"{statistics.median(reply.waits[0] for reply in own):.2f}", f"{max(gaps):.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def longest_gap_beside_a_prompt(way):
    draw = random.Random("beside")
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(way, [message("user", 20, draw)], 96)
        time.sleep(0.5)
        way([message("system", 10, draw), message("user", 1990 - _TOKENS_OF_THE_REPLYS_START, draw)], 1)
        if stream.done():
            raise click.ClickException("the stream ended before the long prompt")
        return max(stream.result().waits[1:])


def repository_of_ours(reuse):
    folder = WORK / "generation" / "conversations"
    return folder / "repo" if reuse else build(MODEL, folder, "--name=ours", "--no-perf")


@contextlib.contextmanager
def serving(repository, names):
    """Serves these ways, all but llama.cpp on one Triton. Yields a warmed-up function for each, by its name."""
    for other in (other for other in repository.iterdir() if not other.name.startswith("ours")):
        shutil.rmtree(other)
    peers = write_generators(repository, MODEL, _INPUTS, "conversation")
    for unwanted in set(peers) - set(names):
        shutil.rmtree(repository / unwanted)
    (manifest,) = read_versions(repository / "ours")
    with running_server(repository, environment={"HF_HUB_CACHE": HF_HUB_CACHE}) as server:
        ours, plain = server.entry(manifest), replace(manifest.interface, streams=False, max_batch_size=8)
        entries = {peer: replace(ours, name=peer, models=(peer,), interface=plain) for peer in peers} | {"ours": ours}
        with ours.connect() as client, contextlib.ExitStack() as stack:
            ways = {name: functools.partial(ask, entries[name], client) for name in names if name != _LLAMA_CPP}
            if _LLAMA_CPP in names:
                ways[_LLAMA_CPP] = functools.partial(ask_in_one_piece, stack.enter_context(serving_llama_cpp(NAME)))
            for way in ways.values():
                converse(way, Workload(2, 1, 10, 150, 3), "warm-up")
            yield ways


@click.command()
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--way", "names", type=click.Choice(_WAYS), multiple=True, default=_WAYS[:-1])
@click.option("--rounds", default=3)
@click.option("--reuse", is_flag=True, help="Keep the repository of the last run.")
def main(workloads, names, rounds, reuse):
    print(hardware())
    with serving(repository_of_ours(reuse), names) as ways:
        print("\n| Workload | Way | Seconds | Over eager | Eager's texts | First token, s | Longest gap, s |")
        print("| --- " * 7 + "|")
        for name in workloads or WORKLOADS:
            compare(name, ways, rounds)
        gap = longest_gap_beside_a_prompt(ways["ours"])
        print(f"\nA stream's longest gap beside a 2,000-token prompt: {gap:.2f} s")


if __name__ == "__main__":
    main()
