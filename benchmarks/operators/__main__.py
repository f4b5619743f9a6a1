"""Runs the subjects, prints those that disagree and the counts, and can write the list of faithful operators."""

import argparse
import dataclasses
import gc
import json
import multiprocessing
import re
import resource
import sys
from pathlib import Path

import torch

from aitune_triton.export.faithful_operators import LIST_FILE

from .path import RUNNERS, Exported
from .patterns import pattern_subjects
from .subjects import database_subjects
from .trial import Result, try_subject

_SECONDS_A_SUBJECT = 120
_MAX_MEMORY = 4 << 30
_HEADER = (
    "# Written by `python -m benchmarks.operators --write`: the operators that agreed with PyTorch on every input."
)


def _work(subjects, seed, pipe):
    # Some values are sizes, and PyTorch is to raise on those that are huge.
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    for subject in subjects:
        pipe.send(try_subject(subject, seed))


def run(subjects, seed):
    """In a child, as some values make PyTorch or ONNX Runtime end the process."""
    left = list(subjects)
    while left:
        results, pipe = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_work, args=(left, seed, pipe))
        child.start()
        pipe.close()
        try:
            while left and results.poll(_SECONDS_A_SUBJECT):
                result = results.recv()
                left.pop(0)
                yield result
        except EOFError:
            child.join()
        finally:
            child.kill()
            child.join()
        if left:
            yield Result(left.pop(0).title, wrong=[f"its process ended with {child.exitcode}"])


def faithful_operators(results):
    """An operator that only ever ran beside a wrong answer is not among them, nor is the subject of one."""
    shown = {name for result in results if result.agreed and not result.wrong for name in result.operators}
    return sorted(shown - {word for result in results if result.wrong for word in re.split(r"[. ]", result.title)})


def summary(results):
    def entries(keep):
        return len({result.title.rpartition(" ")[0] for result in results if keep(result)})

    return {
        "entries": entries(lambda _: True),
        "entries with a case to try": entries(lambda r: r.agreed or r.wrong or r.not_exported),
        "entries that export": entries(lambda r: r.agreed or r.wrong),
        "entries that disagree": entries(lambda r: r.wrong),
        "pairs of entry and dtype": len(results),
        "calls that agreed": sum(result.agreed for result in results),
        "calls declined": sum(result.declined for result in results),
        "calls that PyTorch leaves open": sum(result.left_open for result in results),
        "calls that disagreed": sum(len(result.wrong) for result in results),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for titles such as 'atan2 float32'")
    parser.add_argument("--backend", choices=list(RUNNERS), default=Exported.backend)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="a file of JSON lines; subjects that it holds are not run again")
    parser.add_argument("--write", action="store_true", help=f"write {LIST_FILE.name}")
    options = parser.parse_args()
    if options.write and (options.only or options.backend != Exported.backend):
        parser.error("--write needs every subject, in ONNX Runtime")
    torch.set_num_threads(1)
    Exported(torch.neg, torch.ones(1))  # So that no child pays for the first export.
    Exported.backend = options.backend
    gc.freeze()
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    results = [Result(**json.loads(line)) for line in lines]
    done = {result.title for result in results}
    subjects = [
        s
        for s in (*pattern_subjects(), *database_subjects())
        if re.search(options.only, s.title) and s.title not in done
    ]
    for result in run(subjects, options.seed):
        results.append(result)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(dataclasses.asdict(result)), file=file)
        if result.wrong:
            print(f"{result.title}: {len(result.wrong)} wrong, as {result.wrong[0]}", flush=True)
    print(*(f"{name}: {count}" for name, count in summary(results).items()), sep="\n")
    if options.write:
        LIST_FILE.write_text("\n".join([_HEADER, *faithful_operators(results), ""]))
    return any(result.wrong for result in results)


if __name__ == "__main__":
    sys.exit(main())
