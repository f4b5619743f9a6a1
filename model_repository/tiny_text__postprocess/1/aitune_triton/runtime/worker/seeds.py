"""Chooses the seed of a request."""

import secrets
from collections.abc import Mapping
from typing import Any

from ..values.refusal import RefusedError


def seed_of(parameters: Mapping[str, Any]) -> int:
    """Returns the request's own seed, or else a new one: no sample need show that the model draws random numbers."""
    if "seed" not in parameters:
        return secrets.randbits(63)
    seed = parameters["seed"]
    if type(seed) is not int or not 0 <= seed < 2**64:
        raise RefusedError(f"parameter 'seed' must be a whole number from 0 up, not {seed!r}")
    return seed
