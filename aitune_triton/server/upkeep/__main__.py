"""The image's first process: `python3 -m upkeep tritonserver FLAGS...`.

It runs Triton and the gateway, and drains them on SIGTERM. It exits with 1 when the gateway or one of Triton's Python
processes dies, so that the container is replaced.
"""

import argparse
import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from . import GATEWAY_VARIABLE, LINGER_VARIABLE, PLAN_FILE
from .draining import DRAINING_VARIABLE, TRITON_FLAG, DrainPlan, TritonProcess, drain_and_stop, draining_file
from .processes import PythonProcesses


class GatewayProcess:
    """The copy of the gateway beside this folder, run by the Python that has the requirements."""

    def __init__(self, url: str, flags: Sequence[str]) -> None:
        command = [os.environ.get("AITUNE_TRITON_PYTHON", sys.executable), "-m", "gateway", f"--url={url}", *flags]
        self.process = subprocess.Popen(command, cwd=Path(__file__).parents[1], start_new_session=True)

    def stop_accepting(self) -> None:
        self.process.terminate()

    def wait(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None


def main(command: Sequence[str], draining: Path) -> str | int:
    """Runs Triton's `command` and the gateway, if one is set, until a signal drains them or a process dies.

    Returns a value for `sys.exit`: an exit code, or a message that says what went wrong.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--http-port", type=int, default=8000)
    parser.add_argument("--grpc-port", type=int, default=8001)
    parser.add_argument("--model-control-mode", default="none")
    flags, _ = parser.parse_known_args(command[1:])
    plan = DrainPlan(**json.loads(Path(__file__).with_name(PLAN_FILE).read_bytes()))
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    prefix = f"aitune_{secrets.token_hex(6)}_"
    ours = [TRITON_FLAG, f"--backend-config=python,shm-region-prefix-name={prefix}"]
    environment = os.environ | {DRAINING_VARIABLE: str(draining)}
    process = subprocess.Popen([command[0], *ours, *command[1:]], env=environment, start_new_session=True)
    triton = TritonProcess(
        process.pid, "127.0.0.1", flags.http_port, flags.grpc_port, lambda: process.poll() is None, draining
    )
    python_processes, is_loaded = PythonProcesses(process.pid), False
    gateway = None
    try:
        if gateway_flags := shlex.split(os.environ.get(GATEWAY_VARIABLE, "")):
            gateway = GatewayProcess(f"127.0.0.1:{flags.grpc_port}", gateway_flags)
        while not signals:
            if gateway and gateway.wait(0):
                return "The gateway has ended."
            if process.poll() is not None:
                return process.returncode
            if python_processes.one_has_died():
                return "One of Triton's Python processes has died, and Triton does not replace it."
            if not is_loaded and (is_loaded := triton.is_ready()) and flags.model_control_mode == "none":
                python_processes.expect_the_present_ones()
            time.sleep(0.5)
        time.sleep(float(os.environ.get(LINGER_VARIABLE, 0)))
        is_drained = drain_and_stop(triton, plan, gateway)
        return 0 if is_drained else "Triton was stopped before it had answered every request."
    finally:
        if gateway:
            gateway.process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        # A pod's /dev/shm outlives its container.
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)


if __name__ == "__main__":
    with draining_file() as path:
        sys.exit(main(sys.argv[1:], path))
