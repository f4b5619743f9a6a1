"""Enums whose members are also their names in files and on the command line."""

import enum


class Named(str, enum.Enum):
    """A member equals, prints and is stored as its text. Python 3.10 has no `StrEnum`."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)
