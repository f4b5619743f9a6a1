"""`make gpu-check`: runs each check in a process of its own, as a CUDA error spoils one, and writes one report."""

import argparse
import contextlib
import faulthandler
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from aitune_triton.host.machine import usable_cores
from tests.gpu.checks import CHECKS, describe_machine

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "FAILED", "skipped", "pending"
MIN_SECONDS = 20
CORES_A_CHECK = 4
LOG_LINES = 150


@dataclass(frozen=True)
class Outcome:
    """How a check ended."""

    state: str
    findings: str = ""
    log: str = ""
    seconds: float = 0

    def describe(self, name):
        time_taken = f" ({self.seconds:.0f} s)" if self.seconds else ""
        return "\n          ".join([f"{self.state:8}{name}{time_taken}", *self.findings.splitlines()])


class Report:
    """Rewrites its file after each check, so that it is of use however the run ends."""

    def __init__(self, path, heading, names):
        self._path, self._heading, self._lock = path, heading, threading.Lock()
        self.outcomes = dict.fromkeys(names, Outcome(UNFINISHED))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, name, outcome):
        with self._lock:
            self.outcomes[name] = outcome
            self._write()
            print(outcome.describe(name), flush=True)

    def _write(self):
        summary = "\n".join(outcome.describe(name) for name, outcome in self.outcomes.items())
        logs = [f"## {name}\n{outcome.log}" for name, outcome in self.outcomes.items() if outcome.state == FAILED]
        self._path.write_text("\n\n".join([self._heading, summary, *logs]) + "\n", encoding="utf-8")


class Processes:
    """Runs checks, each as a process group, which ends with its check."""

    def __init__(self, device, deadline):
        self._device, self._deadline, self._running = device, deadline, set()

    def run(self, name):
        start = time.monotonic()
        limit = min(CHECKS[name].seconds, self._deadline - start)
        if limit < MIN_SECONDS:
            return Outcome(SKIPPED, "no time was left; name it with --only")
        with tempfile.TemporaryDirectory() as folder:
            findings, log = Path(folder, "findings"), Path(folder, "log")
            command = [sys.executable, "-u", "-m", __package__, f"--device={self._device}", f"--here={name}"]
            with findings.open("w") as out, log.open("w") as err:
                # The check prints its threads' stacks just before the limit.
                code = self._wait_for([*command, f"--seconds={limit - 3}"], limit, out, err, folder)
            said, lines = findings.read_text(errors="replace"), log.read_text(errors="replace").splitlines()
        if code == 0:
            return Outcome(PASSED, said, seconds=time.monotonic() - start)
        reason = f"stopped after {limit:.0f} s" if code is None else f"exit code {code}: {''.join(lines[-1:])[:300]}"
        return Outcome(FAILED, said + reason, "\n".join(lines[-LOG_LINES:]), time.monotonic() - start)

    def stop(self):
        self._deadline = 0
        for process in list(self._running):
            _kill_group(process)

    def _wait_for(self, command, seconds, out, err, folder):
        """Returns the exit code, or None if the time ran out."""
        environment = os.environ | {"TMPDIR": folder}
        with subprocess.Popen(command, stdout=out, stderr=err, env=environment, start_new_session=True) as process:
            self._running.add(process)
            try:
                return process.wait(seconds)
            except subprocess.TimeoutExpired:
                return None
            finally:
                _kill_group(process)
                self._running.discard(process)


def _kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def check_all(options):
    """Returns 1 if a check failed, 3 if none could run, and else 0."""
    processes = Processes(options.device, time.monotonic() + options.seconds)
    heading = f"# Checks on {options.device}, {options.jobs} at a time\n\n{describe_machine(options.device)}"
    print(heading, end="\n\n", flush=True)
    report = Report(options.out, heading, options.only or CHECKS)
    runnable = []
    for name in list(report.outcomes):
        if lack := CHECKS[name].why_skipped(options.device):
            report.add(name, Outcome(SKIPPED, lack))
        else:
            runnable.append(name)
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            list(pool.map(lambda name: report.add(name, processes.run(name)), runnable))
        finally:
            processes.stop()
    print(f"\nThe report is in {options.out}.")
    states = {outcome.state for outcome in report.outcomes.values()}
    if FAILED in states:
        return 1
    return 0 if PASSED in states else 3


def check_here(options):
    logging.basicConfig(format="%(relativeCreated)7d ms  %(message)s")
    logging.getLogger("aitune_triton").setLevel(logging.INFO)
    faulthandler.enable()
    faulthandler.dump_traceback_later(options.seconds)
    with tempfile.TemporaryDirectory() as folder:
        CHECKS[options.here].run(options.device, Path(folder))
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.txt"))
    parser.add_argument("--seconds", type=float, default=570, help="for all checks together")
    parser.add_argument("--jobs", type=int, default=max(1, usable_cores() // CORES_A_CHECK), help="checks at a time")
    parser.add_argument("--only", action="append", choices=CHECKS, metavar="NAME")
    parser.add_argument("--here", choices=CHECKS, metavar="NAME", help="run one check in this process")
    given = parser.parse_args()
    sys.exit(check_here(given) if given.here else check_all(given))
