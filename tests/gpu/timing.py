"""Compares the speed of two functions, which take turns so that other load on the machine slows both."""

import statistics
import time

from aitune_triton.host.devices import wait_for_gpu


def print_speedup(what, eager, tuned, rounds):
    times = [], []
    for _ in range(rounds + 1):
        for function, taken in zip((eager, tuned), times, strict=True):
            wait_for_gpu()
            start = time.perf_counter()
            function()
            wait_for_gpu()
            taken.append(time.perf_counter() - start)
    before, after = (statistics.median(taken[1:]) for taken in times)
    print(f"{what}: {before / after:.2f} times eager's speed ({before * 1e3:.1f} ms, then {after * 1e3:.1f} ms)")


def layers_on(device):
    """Returns the depth of a model. Compiling takes most of the time, and a CPU only tries the checks themselves."""
    return 1 if device == "cpu" else 2
