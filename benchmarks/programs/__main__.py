"""Checks a range of seeds, prints the faults and the counts, and exits with 1 if there is a fault."""

import argparse
import collections
import sys
from concurrent.futures import ThreadPoolExecutor

from .checking import check_program
from .generator import program


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--show", type=int, metavar="SEED", help="print that seed's model.py, and do nothing else")
    options = parser.parse_args()
    if options.show is not None:
        print(program(options.show))
        return False
    totals = collections.Counter()
    with ThreadPoolExecutor(options.workers) as pool:
        for verdict in pool.map(check_program, range(options.first, options.first + options.count)):
            counts = {"graphs": verdict.graphs, "answered": verdict.answered, "refused": verdict.refused}
            counts["batched"] = verdict.batched
            print(f"seed {verdict.seed}: {verdict.layout} {counts}", *verdict.faults[:3], sep="\n  ", flush=True)
            totals.update(counts | {"programs": 1, "with a fault": int(bool(verdict.faults))})
    print(dict(totals))
    return totals["with a fault"] > 0


if __name__ == "__main__":
    sys.exit(main())
