"""`make gpu-check`: runs each check in a process of its own, as a CUDA error spoils one, and writes one file."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aitune_triton.host.devices import gpu_count
from tests.gpu.checks import CHECKS, SkippedError

SKIPPED = 77
LONGEST_CHECK_SECONDS = 180


def run(command, seconds):
    """Its exit code, None if it ran out of time, and all that it printed."""
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as process:
            try:
                code = process.wait(seconds)
            except subprocess.TimeoutExpired:
                code = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return code, log.read().decode(errors="replace").strip()


def outcome_of(name, device, seconds):
    """`passed`, `skipped` or `FAILED`, and the details."""
    if device != "cpu" and not gpu_count():
        return "skipped", "PyTorch sees no GPU"
    if seconds < 10:
        return "skipped", "no time was left"
    limit = min(seconds, LONGEST_CHECK_SECONDS)
    code, said = run([sys.executable, "-m", __package__, "--device", device, "--here", name], limit)
    if code is None:
        return ("FAILED", f"{said}\nstopped after {limit} s") if limit < seconds else ("skipped", "the time ran out")
    return ("passed", "") if code == 0 else ("skipped" if code == SKIPPED else "FAILED", said)


def check_all(options):
    deadline, lines, details = time.monotonic() + options.seconds, [], []
    for name in options.only or CHECKS:
        state, said = outcome_of(name, options.device, deadline - time.monotonic())
        lines.append(f"{state:8}{name}" + (f": {said.splitlines()[-1][:200]}" if said else ""))
        details += [f"## {name}\n{said}"] if state == "FAILED" else []
        print(lines[-1], flush=True)
    facts = [[sys.executable, "-m", "aitune_triton", "doctor"], *([["nvidia-smi"]] * bool(shutil.which("nvidia-smi")))]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    sections = [f"# Checks on {options.device}", "\n".join(lines), *(run(fact, 30)[1] for fact in facts), *details]
    options.out.write_text("\n\n".join(sections) + "\n")
    print(f"Attach {options.out} to a bug report.")
    return 1 if details else 0 if any(line.startswith("passed") for line in lines) else 3


def check_here(name, device):
    with tempfile.TemporaryDirectory() as folder:
        try:
            CHECKS[name](device, Path(folder))
        except SkippedError as reason:
            print(reason)
            return SKIPPED
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.txt"))
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--only", action="append", choices=CHECKS)
    parser.add_argument("--here", choices=CHECKS, help="Run one check in this process.")
    given = parser.parse_args()
    sys.exit(check_here(given.here, given.device) if given.here else check_all(given))
