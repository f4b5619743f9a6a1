"""The failures that a user can act on. Each carries the exit code of the command line."""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = f"{Path(__file__).parent}/"

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EMFILE)
# The last four are how `torch.save` and NumPy report any failed write.
_STORAGE_FAULT = re.compile(
    "|".join(map(os.strerror, _STORAGE_ERRORS))
    + r"|PytorchStreamWriter failed|unexpected pos \d+ vs \d+|basic_ios::clear|\d+ requested and \d+ written"
)
_PASSING_SHORTAGE = re.compile(r"out of memory|MemoryError|bad_alloc|(t|ed to) allocate|was stopped after", re.I)


class AituneError(Exception):
    """Base of every error that aitune-triton raises on purpose."""

    exit_code = 1


class CheckFailedError(AituneError):
    """The work was done, and its result is not good enough."""


class BadInputError(AituneError):
    """The options, the model or the samples cannot be used."""

    exit_code = 2


class MissingError(AituneError):
    """This machine lacks something."""

    exit_code = 3


class InternalError(AituneError):
    """The unmodified model runs, and fails only with our own code in it."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(
            f"{summarize(error)}\nYour model does not raise this by itself: it is a fault in aitune-triton. "
            "--debug shows where."
        )


class AttemptFailedError(Exception):
    """One attempt at a graph is over. The message goes into the report, and the build goes on."""


class DisagreementError(AttemptFailedError):
    """The graph runs, and its answers are too far from PyTorch's."""


class NotRunError(AttemptFailedError):
    """The attempt cannot be made on this machine, or is not worth making."""


class UserCodeError(BadInputError):
    """The user's own code raised; the message holds their frames and none of ours."""

    def __init__(self, doing: str, error: BaseException) -> None:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((_PACKAGE, "<frozen")) and not frame.filename.endswith("contextlib.py")
        ]
        lines = ["Traceback (most recent call last):\n", *traceback.format_list(frames)] if frames else []
        lines += traceback.format_exception_only(type(error), error)
        super().__init__(f"Your code raised an exception {doing}. Fix it and run again.\n{''.join(lines).rstrip()}")


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    try:
        yield
    except AituneError:
        raise
    except (Exception, SystemExit) as error:
        require_sound_storage(error)
        raise UserCodeError(doing, error) from error


def storage_fault(failure: BaseException | str) -> MissingError | None:
    """Returns an error if a failure is that of a disk. It goes by the words, as libraries wrap a failed write."""
    texts = [failure] if isinstance(failure, str) else traceback.format_exception(failure, limit=0)
    line = next(filter(_STORAGE_FAULT.search, "".join(texts).splitlines()), None)
    advice = "Check the free space of --out, TMPDIR and the cache."
    return MissingError(f"A file could not be written or read ({line.strip()[:400]}). {advice}") if line else None


def require_sound_storage(failure: BaseException | str) -> None:
    """Raises if a failure is that of a disk, which says nothing of the model and so must end the job."""
    if fault := storage_fault(failure):
        raise fault


def may_pass(reason: str) -> bool:
    """Tells whether an attempt failed for want of memory or time, which the next build may have."""
    return bool(_PASSING_SHORTAGE.search(reason))


def is_our_fault(error: BaseException) -> bool:
    """Tells whether our own code raised an error by mistake, rather than on purpose or from within a library."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_deliberate = type(error).__module__.startswith(f"{__package__}.") or (last.line or "").startswith("raise")
    only_passes_on = last.name.startswith("__torch_")
    return last.filename.startswith(_PACKAGE) and not (is_deliberate or only_passes_on)


def summarize(error: BaseException) -> str:
    """Returns one line for a report: that of the root cause, as exporters wrap it in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first_line}"[:400]
