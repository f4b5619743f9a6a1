"""What a Python model knows about the model that it serves. Stored as `serving.json`."""

from dataclasses import dataclass, field
from typing import Any

from .values.named import Named

Node = tuple[Any, ...]
"""A structure without its data, as nested tuples: hashable, and storable as JSON."""

Shape = tuple[int, ...]
"""A whole shape, batch axis included; -1 is a dynamic axis."""

WEIGHTS_FOLDER = "weights"
"""In a Python model's version folder: the saved model, and the graphs that read their weights from it."""
SERVING_FILE = "serving.json"

SEED = 20_240_229
"""The seed with which a build loads the model, and makes every call."""

TIME_LIMIT_PARAMETER = "time_limit_seconds"
MAX_QUEUE_PARAMETER = "max_queue"
"""In the config of a Python model, where an operator can change them."""

MAX_QUEUE_VARIABLE = "AITUNE_TRITON_MAX_QUEUE"
"""In the server's environment, it overrides that parameter for every model."""


class Kind(Named):
    """What Python sees of an input or an output."""

    TENSOR = "tensor"
    ARRAY = "array"
    NUMBER = "number"
    STRING = "string"
    BLOB = "blob"
    TEXT_ROWS = "text"
    BYTES_ROWS = "bytes"
    JSON_ROWS = "json"
    NUMBER_ROWS = "numbers"


class Step(Named):
    """The user's functions, in their order."""

    PREPROCESS = "preprocess"
    RUN = "run"
    POSTPROCESS = "postprocess"


class Role(Named):
    """The job of a Python model."""

    GLUE = "glue"
    PREPROCESS = "preprocess"
    POSTPROCESS = "postprocess"


@dataclass(frozen=True)
class Port:
    """A named tensor of a graph or a Triton model."""

    name: str
    dtype: str
    shape: Shape
    optional: bool = False


ROWS = Port("rows", "uint8", (-1,))
"""Tells an ensemble's last step how many rows the request had."""

ANSWERED = Port("answered", "uint8", (-1, -1))
"""Brings it the graphs' outputs for a request that was run in pieces. Otherwise one byte a row."""

TICKET = Port("ticket", "int64", (-1, 2))
"""Tells it where to report that the request has left the ensemble. See `relay/tickets.py`."""


CACHE_ROOM, CACHE_RETURNED = "cache.room", "cache.returned"
"""Inputs with defaults, of a graph that reads a cache in place. See `backends/onnxruntime/cache_in_place.py`."""

RESULTS_FROM = "results.from"
"""Another, if the graph takes several tokens: the first of them that gets a result, by default the last.

A call that gives it gets only the cache's new entries, as the tokens are guesses.
"""

APPENDS_KEY = "aitune.appends"
"""In such a graph's metadata, it maps each cache input to the output that is its longer version."""


@dataclass(frozen=True)
class Field(Port):
    """An input or output of the entry model."""

    kind: Kind = Kind.TENSOR
    device: str = "cpu"


@dataclass(frozen=True)
class Bound:
    """A declared limit on an axis. Axes with the same label have equal sizes."""

    input: str
    axis: int
    label: str
    low: int
    high: int


@dataclass(frozen=True)
class Reads:
    """What a trace could have read besides its arguments. See `state/frozen.py`."""

    names: tuple[str, ...] = ()
    """Every attribute and global that the code which ran mentions."""
    homes: tuple[str, ...] = ()
    """The user's own Python modules, whose globals count."""
    digest: str = ""
    """Of the values that were found under those names."""


@dataclass(frozen=True)
class Interface:
    """The entry model as its clients see it."""

    inputs: tuple[Field, ...]
    parameters: dict[str, tuple[Node, ...]]
    """Each parameter of the first step, with the structures that it had in the samples."""
    outputs: tuple[Field, ...] = ()
    results: tuple[Node, ...] = ()
    bounds: tuple[Bound, ...] = ()
    max_batch_size: int = 0
    """The most rows of one call, which is what was tuned for. 0: the entry does not batch."""
    merges: bool = False
    """Rows were shown not to affect each other, so the entry has `dynamic_batching`."""
    seeded: bool = False
    """The samples draw random numbers."""
    most_rows: int = 0
    """Of a request, if that is more than `max_batch_size`."""
    streams: bool = False
    """`run` yields."""
    takes_values_once: bool = False
    """The entry batches, and still a value of the whole request need not be repeated for each row."""
    has_sequences: bool = False
    """`model.py` defines `start_sequence`, and each request belongs to a sequence."""
    api: str | None = None
    """The gateway's route that `model.py` declares."""
    sampling_rate: int | None = None
    """The rate at which a transcription model takes its audio, if `model.py` sets one."""

    @property
    def has_many_responses(self) -> bool:
        """Tells whether a stored answer is that of a whole stream or sequence."""
        return self.streams or self.has_sequences

    @property
    def accepted_rows(self) -> int:
        return max(self.max_batch_size, self.most_rows)


@dataclass(frozen=True)
class Outcome:
    """What a call returns and what it does to its arguments, in terms of a graph's outputs."""

    outputs: tuple[tuple[str, int, str], ...]
    """Name, rank and device of each new tensor."""
    result: Node
    rewritten_objects: tuple[tuple[int, Node], ...]
    overwritten_tensors: tuple[tuple[int, int], ...]


Ranges = tuple[tuple[tuple[int, int], ...], ...]
"""The least and greatest size of each axis of each tensor."""

UNBOUNDED = 2**63 - 1


@dataclass(frozen=True)
class Contract:
    """The calls that one graph may answer."""

    signature: Node
    tensor_names: tuple[str, ...]
    number_names: tuple[str, ...]
    ranges: Ranges
    conditions: tuple[str, ...]
    """Python expressions over `shape[tensor][axis]`. The numbers follow the tensors, as if they were one more shape."""
    constants: tuple[int | float | None, ...]
    """The value of each number; None where it is an input of the graph."""
    number_ranges: tuple[tuple[int | float, int | float], ...]
    index_limits: tuple[tuple[int, int], ...]
    """Tensors that index a table, and the table's length."""
    may_be_infinite: tuple[str, ...]
    """Inputs and outputs that were not finite in a recorded call, on which the graph agreed with PyTorch."""
    outcome: Outcome
    value_checks: tuple[str, ...] = ()
    """What the graph itself checks, each as the message for a failure. It then has an output that says if all held."""
    proven: Ranges = ()
    """The sizes within which it was compared with PyTorch."""
    reads: Reads = Reads()


@dataclass(frozen=True)
class Needs:
    """The machine that compiled code runs on. None: any."""

    machine: str | None = None
    cpu_flags: tuple[str, ...] = ()
    torch: str | None = None
    gpu: str | None = None
    """Its compute capability."""


@dataclass(frozen=True)
class GraphModel:
    """A graph as a Triton model, or as a file that the glue runs itself."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    max_batch_size: int
    file: str | None = None
    """Within the glue's folder."""
    runner: str | None = None
    """The class that runs that file, as `module:name`."""
    needs: Needs | None = None
    config_names: dict[str, str] = field(default_factory=dict)
    """The inputs and outputs that its Triton model knows by another name."""


TensorAxis = tuple[str, int]
"""An input or output of a graph, and one of its axes."""


@dataclass(frozen=True)
class Length:
    """Axes that can be padded together, by the same amount, without a change to the rest of any output."""

    inputs: tuple[TensorAxis, ...]
    outputs: tuple[TensorAxis, ...]
    is_padded_at_end: bool
    most: int
    """The size of the first input's axis up to which that was shown."""
    masks: tuple[str, ...] = ()
    """The inputs among them that are masks. A call that hides a whole row is not padded."""


@dataclass(frozen=True)
class Mask:
    """An input that a call leaves out when it would be all ones."""

    name: str
    dtype: str
    like: TensorAxis
    longer_by: int


@dataclass(frozen=True)
class Joining:
    """How the calls of a graph are batched with those of other requests."""

    graph: int
    """The index, among the module's graphs, of the one that runs them: this one, or another that takes the `masks`."""
    lengths: tuple[Length, ...] = ()
    masks: tuple[Mask, ...] = ()
    numbers: tuple[str, ...] = ()
    """The inputs that hold one number for all rows. Only calls that agree in them are batched."""
    max_rows: int = 0
    """Of a batch, for a graph that Triton itself cannot batch because of those."""


MAX_WHOLE_PROMPT = 64
"""A prompt of up to this many tokens is never cut up. It gains more from a batch with others."""


@dataclass(frozen=True)
class Chunking:
    """How a graph that starts a prompt hands the rest of a long one to a graph that goes on from a cache."""

    graph: int
    """The place of that other one among the module's graphs."""
    tokens: tuple[str, ...]
    """The inputs of which a chunk gets its own positions, along axis 1."""
    masks: tuple[str, ...]
    """Those of which it gets all positions up to its end."""
    cache: tuple[tuple[str, str], ...]
    """Each output that holds the cache, and the input by which the next chunk gets it."""
    axis: int
    """Of the positions, in those outputs."""
    position_bytes: int
    """What the cache takes for one position of one row."""
    most: int
    """The length up to which chunks were shown to give what the whole prompt gives."""


@dataclass(frozen=True)
class Lookahead:
    """How the graph of a prompt's later chunks computes several decode steps at once."""

    graph: int
    """The place, among the module's graphs, of the one that takes those steps one by one."""
    most: int
    """The length up to which the two were shown to agree."""


@dataclass(frozen=True)
class ServedGraph:
    """A contract, and the models that compute it one after the other."""

    contract: Contract
    steps: tuple[GraphModel, ...]
    joining: Joining | None = None
    chunking: Chunking | None = None
    lookahead: Lookahead | None = None
    """Only with `chunking`."""


@dataclass(frozen=True)
class Adapter:
    """How a module of a model with sequences is called as a `StatefulStep`."""

    state: tuple[str, ...]
    """The paths, from the module, of the attributes and buffers that change during a sequence."""
    batch_axes: dict[str, int] = field(default_factory=dict)
    """By the path of a tensor, such as `arguments.hx`, its batch axis, where that is not 0."""


@dataclass(frozen=True)
class SetUp:
    """What the first call of a model sets up, such as a cache. Every request starts from the state after it."""

    undone: tuple[str, ...] = ()
    """The paths of its changes that belong to that one request, and so are not kept."""
    is_in_saved_model: bool = True
    """Otherwise the worker has to make that call again when it starts."""


@dataclass(frozen=True)
class Serving:
    """All that one Python model has to know."""

    role: Role
    interface: Interface
    source_file: str | None
    """The user's file within `source/`; None for a live object, whose code is in the saved file."""
    model_is_saved: bool
    python: str | None
    """The version that the saved file needs, if it holds compiled code."""
    device: str
    threads: int
    graph_threads: int
    """For PyTorch, and for the graphs that run in this process. 0: the library's default."""
    modules: dict[str, tuple[ServedGraph, ...]]
    """For the glue: the graphs of each tuned module, by the module's path."""
    middle: ServedGraph | None = None
    """For an ensemble's steps: all that lies between them, as if it were one graph."""
    middle_steps: tuple[GraphModel, ...] = ()
    """The models that make it up."""
    load_arguments: dict[str, str] = field(default_factory=dict)
    """For `load_model()`, as the user wrote them."""
    most_in_flight: int = 1
    """The requests that take turns at once."""
    instances: int = 1
    """They share the memory for caches."""
    weights_on_host: bool = False
    """For an ensemble's step that never touches them, and so needs no copy on the GPU."""
    slots: int = 1
    """The requests that the relay always accepts, and hands to the worker at once."""
    batch_requests: bool = False
    """The user's code is called once for several requests."""
    set_up: SetUp = SetUp()
    written_objects: tuple[str, ...] = ()
    """The paths of the large tensors, arrays and containers that requests write to. The worker copies those."""
    adapters: dict[str, Adapter] = field(default_factory=dict)
    """By the path of a tuned module. Its graphs are those of the step."""
