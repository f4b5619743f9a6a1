"""Prints the packages that a Python model imports while it answers. `package` runs it in the model's folder.

Standard input is a pickled list of requests. A repository carries its own copy, so this exchange must not change.
"""

import json
import os
import pickle
import pkgutil
import sys
from pathlib import Path


def main() -> None:
    at_start, answer = set(sys.modules), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The user's code may print.
    from .specs import SERVING_FILE, Serving
    from .values.storage import read_json
    from .worker.bundle import load_pipeline

    folder = Path.cwd()
    serving = read_json(folder / SERVING_FILE, Serving)
    pipeline = load_pipeline(folder, serving)
    libraries = set()
    for step in (step for graphs in serving.modules.values() for graph in graphs for step in graph.steps):
        # A runner may import its library only when it opens a graph, which could need a GPU.
        if step.runner and (library := getattr(pkgutil.resolve_name(step.runner), "library", None)):
            libraries.add(library)
    for request in pickle.load(sys.stdin.buffer):
        pipeline.answer(request, serving.interface)
    with answer:
        json.dump(sorted(libraries | {name.partition(".")[0] for name in sys.modules.keys() - at_start}), answer)


if __name__ == "__main__":
    main()
