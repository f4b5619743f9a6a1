"""Runs a function in a new process, so that a crash, a hang or a lack of memory ends only that."""

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..errors import AttemptFailedError, require_sound_storage, summarize
from .files import import_root

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


def run_in_child(function: Callable[..., T], *args: Any, seconds: float) -> T:
    """Returns `function(*args)`, computed in a new process. The function, arguments and result are pickled.

    Raises `AttemptFailedError` if it fails, crashes or takes more than `seconds`. An `OSError` is raised as it is, and
    a fault of the storage is not taken for a failed attempt.
    """
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps((function, args)))
        # Not in the user's folder, where a file such as `onnx.py` would hide a library.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(_import_roots(function)), "TMPDIR": folder}
        command = [sys.executable, "-m", __name__, str(exchange)]
        try:
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise AttemptFailedError(f"it was stopped after {seconds:g} s") from None
        if done.returncode < 0:
            name = signal.Signals(-done.returncode).name
            guess = " (out of memory?)" if name == "SIGKILL" else ""
            raise AttemptFailedError(f"its process was ended by {name}{guess}")
        if done.returncode:
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            require_sound_storage(last_words)
            raise AttemptFailedError(f"its process exited with {done.returncode}: {last_words}")
        outcome: T | Exception = pickle.loads(exchange.read_bytes())
    if isinstance(outcome, Exception):
        require_sound_storage(outcome)
        raise outcome
    return outcome


def _import_roots(function: Callable[..., Any]) -> list[str]:
    roots = dict.fromkeys(map(import_root, (__name__, function.__module__)))
    own = [str(root) for root in roots if not root.name.endswith("-packages")]
    return own + [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]


def _serve(exchange: Path) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):  # When memory runs out, the kernel is to end this process first.
            Path("/proc/self/oom_score_adj").write_text("1000")
    function, args = pickle.loads(exchange.read_bytes())
    try:
        outcome = function(*args)
    except AttemptFailedError as error:
        outcome = error
    except OSError as error:  # A fault of the machine is never a result.
        outcome = error
    except Exception as error:
        outcome = AttemptFailedError(summarize(error))
    exchange.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
