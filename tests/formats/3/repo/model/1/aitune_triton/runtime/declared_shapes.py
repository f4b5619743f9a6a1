"""The axes that a user can name in `dynamic_shapes`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DynamicDim:
    """An axis of any size from `min` to `max`. Axes with the same name have equal sizes."""

    name: str
    min: int = 1
    max: int | None = None
    """None: the largest size in the samples."""

    def __post_init__(self) -> None:
        limits = [self.min] if self.max is None else [self.min, self.max]
        if not all(isinstance(limit, int) and limit >= 1 for limit in limits) or limits != sorted(limits):
            raise ValueError(f"{self!r} needs whole numbers with 1 <= min <= max")


@dataclass(frozen=True)
class BatchDim(DynamicDim):
    """The batch axis. Its `max` is the default of `--max-batch-size`."""

    name: str = field(default="batch")
