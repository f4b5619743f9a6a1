"""The image's first process: `python3 -m upkeep tritonserver FLAGS...`.

It exits with 1 when one of Triton's Python processes dies, so that the container is replaced, and drains on SIGTERM.
"""

import argparse
import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from . import LINGER_VARIABLE, PLAN_FILE
from .draining import TRITON_FLAG, DrainPlan, Triton, drain_and_stop
from .processes import PythonProcesses


def main(command: Sequence[str]) -> str | int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--http-port", type=int, default=8000)
    parser.add_argument("--grpc-port", type=int, default=8001)
    parser.add_argument("--model-control-mode", default="none")
    flags, _ = parser.parse_known_args(command[1:])
    plan = DrainPlan.from_json(Path(__file__).with_name(PLAN_FILE).read_text())
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    prefix = f"aitune_{secrets.token_hex(6)}_"
    ours = [TRITON_FLAG, f"--backend-config=python,shm-region-prefix-name={prefix}"]
    process = subprocess.Popen([command[0], *ours, *command[1:]], start_new_session=True)
    triton = Triton(process.pid, "127.0.0.1", flags.http_port, flags.grpc_port, lambda: process.poll() is None)
    python_processes, is_loaded = PythonProcesses(process.pid), False
    try:
        while not signals:
            if process.poll() is not None:
                return process.returncode
            if python_processes.one_has_died():
                return "One of Triton's Python processes has died, and Triton does not replace it."
            if not is_loaded and (is_loaded := triton.is_ready()) and flags.model_control_mode == "none":
                python_processes.expect_the_present_ones()
            time.sleep(0.5)
        time.sleep(float(os.environ.get(LINGER_VARIABLE, 0)))
        return 0 if drain_and_stop(triton, plan) else "Triton was stopped before it had answered every request."
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        # A pod's /dev/shm outlives its container.
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
