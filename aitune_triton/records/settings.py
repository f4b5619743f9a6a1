"""How tuned graphs are served: all that the serving search may change."""

from dataclasses import dataclass

from .options import Layout


@dataclass(frozen=True)
class ServingSettings:
    """Where the graphs run, and how requests reach them."""

    layout: Layout
    uses_graphs: bool = True
    """False: the glue runs everything in PyTorch."""
    in_process: tuple[str, ...] = ()
    """The modules whose graphs the glue runs itself. The others are Triton models of their own."""
    instances: int = 1
    threads: int = 0
    """For each instance. 0: each library's default."""
    queue_delay_us: int = 0
    most_merged: int = 0
    """The rows at which merging stops. 0: the largest batch."""
    time_limit: float = 600
    """The seconds of its own work after which a request is stopped."""
    max_queue: int | None = None
    """The requests that may wait, however long; 0: any number. None: as many as can be answered within a second."""
    interleaves: bool = False
    """Requests run their own Python in turns, and their calls of graphs are batched."""
    slots: int = 16
    """The requests that each instance always accepts."""
    batch_requests: bool = False
    """The user's code is called once for several requests."""

    def describe(self) -> str:
        instances = "1 instance" if self.instances == 1 else f"{self.instances} instances"
        if self.threads:
            instances += " of 1 thread" if self.threads == 1 else f" of {self.threads} threads"
        parts = [self._describe_layout(), instances]
        if self.batch_requests:
            parts.append("batch_requests")
        if self.queue_delay_us:
            parts.append(f"queue delay {self.queue_delay_us / 1e3:g} ms")
        if self.most_merged:
            parts.append("request by request" if self.most_merged == 1 else f"up to {self.most_merged} rows merged")
        return ", ".join(parts)

    def _describe_layout(self) -> str:
        if self.layout == Layout.ENSEMBLE:
            return "an ensemble"
        if not self.uses_graphs:
            return "your code in eager PyTorch"
        return "your code with graphs in its process" if self.in_process else "your code with graphs as Triton models"
