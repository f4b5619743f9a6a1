"""Runs the subjects, prints those that disagree and the counts, and can write the list of faithful operators."""

import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path

from aitune_triton.export.faithful_operators import LIST_FILE

from .path import RUNNERS, Exported
from .processes import Setting, every_subject, try_in_processes
from .trial import Result

_HEADER = (
    "# Written by `python -m benchmarks.operators --write`: the operators that agreed with PyTorch on every input."
)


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
    parser.add_argument("--device", default=Exported.device, help="of the graphs; PyTorch answers on the CPU")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="a file of JSON lines; subjects that it holds are not run again")
    parser.add_argument("--write", action="store_true", help=f"write {LIST_FILE.name}")
    options = parser.parse_args()
    if options.write and (options.only or (options.backend, options.device) != (Exported.backend, Exported.device)):
        parser.error("--write needs every subject, in ONNX Runtime on the CPU")
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    results = [Result(**json.loads(line)) for line in lines]
    done = {result.title for result in results}
    titles = [title for title in every_subject() if re.search(options.only, title) and title not in done]
    for result in try_in_processes(titles, Setting(options.backend, options.device, options.seed), options.workers):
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
