"""Runs a command, and ends it and all its children when standard input closes.

Standard input closes when the parent ends in any way, `kill -9` included. Run as a script, with no imports of ours:

    watchdog.py SECONDS_OF_GRACE SHARED_MEMORY_PREFIX FOLDER_TO_REMOVE COMMAND...
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path


def main(grace: str, shared_memory_prefix: str, scratch: str, *command: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while process.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(float(grace))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for region in Path("/dev/shm").glob(f"{shared_memory_prefix}*"):
            region.unlink(missing_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
