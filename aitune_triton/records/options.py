"""What a user can ask of a build. The command line and the Python API both fill these in."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import BadInputError
from ..runtime.values.named import Named
from .releases import NEWEST_RELEASE, find_release

PYTORCH = "torch"
"""As a value of `--backend`: leaving a module as it is."""

_IMAGE = r"([A-Za-z0-9][A-Za-z0-9.-]*(:\d+)?/)?[a-z0-9]+([._/-]+[a-z0-9]+)*(:\w[\w.-]{0,127})?"
_RESERVED_VARIABLES = ("PROTOCOL", "PYTHONPATH", "PORT", "K_SERVICE", "K_CONFIGURATION", "K_REVISION", "STORAGE_URI")


class Strategy(Named):
    """What decides between candidates."""

    THROUGHPUT = "throughput"
    LATENCY = "latency"
    FIRST = "first"


class Layout(Named):
    """The kind of entry model. AUTO is only ever asked for."""

    AUTO = "auto"
    ENSEMBLE = "ensemble"
    GLUE = "glue"


def require_known(values: Iterable[str], known: Collection[str]) -> None:
    for value in values:
        _require(value in known, f"{value!r} is not one of {', '.join(known)}.")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise BadInputError(message)


def _require_client_counts(counts: tuple[int, ...]) -> None:
    _require(
        counts and min(counts) >= 1 and max(counts) <= 1024, "--concurrency takes counts from 1 to 1024, as in 1,8."
    )


def require_outside(folder: Path, repository: Path, option: str) -> None:
    _require(
        not folder.is_relative_to(repository),
        f"Triton loads every folder of a repository as a model. Put {option} outside {repository}.",
    )


@dataclass(frozen=True)
class Programs:
    """Where the user says that NVIDIA's programs are."""

    tritonserver: Path | None = None
    perf_analyzer: Path | None = None


@dataclass(frozen=True)
class TuneOptions:
    """All that the choice of graphs depends on."""

    backends: tuple[str, ...] = ()
    """Empty: all that this machine can run."""
    precisions: tuple[str, ...] = ()
    device: str = "auto"
    strategy: Strategy = Strategy.THROUGHPUT
    latency_budget: float | None = None
    rtol: float | None = None
    atol: float | None = None
    min_share: float = 0.05
    min_depth: int = 0
    max_depth: int = 5
    max_batch_size: int | None = None
    layout: Layout = Layout.AUTO
    concurrency: tuple[int, ...] = (1, 8)
    triton_release: str = NEWEST_RELEASE
    tune_time: float = 1800
    """The seconds after which no further module or candidate is tried."""

    def __post_init__(self) -> None:
        require_known([self.strategy], list(Strategy))
        require_known([self.layout], list(Layout))
        _require(re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device), "--device must be auto, cpu, cuda or cuda:N.")
        _require(0 <= self.min_share <= 1, "--min-share is a fraction from 0 to 1.")
        _require(0 <= self.min_depth <= self.max_depth, "--min-depth must be from 0 to --max-depth.")
        _require(self.max_batch_size is None or self.max_batch_size >= 1, "--max-batch-size must be at least 1.")
        _require(self.tune_time > 0, "--tune-time is in seconds, above 0.")
        _require_client_counts(self.concurrency)
        _require(self.latency_budget is None or self.latency_budget > 0, "--latency-budget must be above 0.")
        for tolerance in (self.rtol, self.atol):
            _require(tolerance is None or 0 <= tolerance < float("inf"), "--rtol and --atol must be 0 or more.")
        _require(
            self.layout != Layout.ENSEMBLE or set(self.backends) != {PYTORCH},
            "An ensemble is made of graphs: add another --backend, or use --layout glue.",
        )
        find_release(self.triton_release)

    @property
    def allows_pytorch(self) -> bool:
        """Whether PyTorch is a candidate, and so a glue that runs graphs in its own process too."""
        return (not self.backends or PYTORCH in self.backends) and self.layout != Layout.ENSEMBLE


@dataclass(frozen=True)
class BuildOptions:
    """All that `build` is asked."""

    name: str
    out: Path
    report_dir: Path
    tuning: TuneOptions = TuneOptions()
    perf: bool = True
    cache: bool = True
    programs: Programs = Programs()
    search_time: float = 0
    model_version: int | None = None
    time_limit: float = 600
    max_queue: int | None = None
    instances: int | None = None
    """None: one, unless the serving search finds that more are faster."""

    def __post_init__(self) -> None:
        _require(
            re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", self.name),
            f"{self.name!r} cannot name a Triton model. Give --name up to 100 ASCII letters, digits, '_', '-' or '.'.",
        )
        require_outside(self.report_dir, self.out, "--report-dir")
        _require(0 < self.time_limit <= 1e9, "--time-limit is in seconds, above 0.")
        _require(self.max_queue is None or 0 <= self.max_queue < 2**31, "--max-queue must be 0 or more.")
        _require(self.instances is None or 1 <= self.instances <= 256, "--instances must be from 1 to 256.")
        _require(self.search_time >= 0, "--search-time is in seconds, from 0 up.")
        _require(self.model_version is None or 1 <= self.model_version < 2**63, "--model-version must be at least 1.")
        _require(
            self.perf or self.tuning.latency_budget is None,
            "--latency-budget is checked with perf_analyzer. Leave out --no-perf.",
        )

    @property
    def searches(self) -> bool:
        return self.perf and self.search_time > 0


@dataclass(frozen=True)
class RegressionLimits:
    """What makes `perf` fail. `max_regression` is a fraction."""

    max_regression: float = 0.1
    max_p99: float | None = None
    min_throughput: float | None = None

    def __post_init__(self) -> None:
        _require(self.max_regression >= 0, "--max-regression must be 0 or more.")
        for limit in (self.max_p99, self.min_throughput):
            _require(limit is None or limit > 0, "--max-p99 and --min-throughput must be above 0.")


@dataclass(frozen=True)
class PerfOptions:
    """All that `perf` is asked."""

    report_dir: Path
    name: str | None = None
    url: str | None = None
    concurrency: tuple[int, ...] | None = None
    baseline: Path | None = None
    against: Path | None = None
    limits: RegressionLimits = RegressionLimits()
    max_time: float = 120
    junit: Path | None = None
    programs: Programs = Programs()

    def __post_init__(self) -> None:
        _require(not (self.baseline and self.against), "Give --baseline or --against, not both.")
        _require(not (self.url and self.against), "--against starts both servers itself. Leave out --url.")
        _require(self.max_time > 0, "--max-time must be above 0.")
        if self.concurrency is not None:
            _require_client_counts(self.concurrency)


@dataclass(frozen=True)
class PackageOptions:
    """All that `package` is asked."""

    out: Path
    name: str | None = None
    image: str | None = None
    namespace: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    extra_index_url: str | None = None

    def __post_init__(self) -> None:
        _require(
            self.image is None or re.fullmatch(_IMAGE, self.image, re.ASCII),
            f"--image takes [REGISTRY/]NAME[:TAG] with the name in lower case, not {self.image!r}.",
        )
        _require(
            self.namespace is None or re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", self.namespace),
            f"--namespace takes up to 63 lower-case letters, digits and inner '-', not {self.namespace!r}.",
        )
        _require(
            self.extra_index_url is None or re.fullmatch(r"https?://[\w.:/%+~-]+", self.extra_index_url, re.ASCII),
            "--extra-index-url takes an http or https address, without a password: it is written into the image.",
        )
        for name, value in self.environment.items():
            _require(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII), f"--env takes ASCII names, not {name!r}.")
            _require(name not in _RESERVED_VARIABLES, f"--env cannot set {name}, which KServe keeps for itself.")
            _require(re.sub(r"[\n\t]", "", value).isprintable(), f"--env {name} holds a control character.")
