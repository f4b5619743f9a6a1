class AttemptFailedError(Exception):
    """One attempt is over. The message goes into the report, and the build goes on."""


class NotRunError(AttemptFailedError):
    """The attempt cannot be made on this machine."""
