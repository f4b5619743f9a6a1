"""How a model did on the data set of the user's `accuracy_gate`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Accuracy:
    """One value of the metric, with its bound."""

    metric: str
    score: float
    bound: float
    higher_is_better: bool
    samples: int

    @property
    def passed(self) -> bool:
        return self.score >= self.bound if self.higher_is_better else self.score <= self.bound

    def describe(self) -> str:
        asked = f"at {'least' if self.higher_is_better else 'most'} {self.bound:g}"
        return f"{self.metric} is {self.score:.4g} on {self.samples} held-out samples, where {asked} is asked"
