"""One served call: `postprocess(model, run(model, **preprocess(model, **request)))`, less the steps left out."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .specs import Interface, Step
from .threads import thread_errors_raised
from .values.calls import Binder
from .values.class_names import ClassTable
from .values.discovery import FoundModule, find_modules
from .values.leaves import result_arrays, to_arguments
from .values.limits import MAX_RESPONSES
from .values.refusal import RefusedError
from .values.signatures import signature_of
from .values.streams import joined, responses_in
from .values.wire import Arrays

STEPS = tuple(map(str, Step))
START_SEQUENCE = "start_sequence"


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # Not `torch.manual_seed`, which takes ten times as long to note the seed for devices that are not in use.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class WithoutModel:
    """A step made of a function that does not take the model, as it holds it already."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Pipeline:
    """The user's model with its steps."""

    def __init__(self, model: Any, steps: Mapping[str, Callable[..., Any]], classes: ClassTable | None = None) -> None:
        self.model = model
        self.steps = steps
        self.classes = classes or ClassTable()
        self.run_binder = Binder(self.signature_of("run"))
        self.binder = Binder(self.signature_of("preprocess")) if "preprocess" in steps else self.run_binder
        self.reset: Callable[[], None] = lambda: None
        """Called before each request. In a build, it undoes what the last one changed, as the server would."""
        self.seed_own_generators: Callable[[int], None] = lambda _: None
        """On the server, it seeds the random generators that the model holds."""

    @functools.cached_property
    def modules(self) -> Mapping[str, FoundModule]:
        return find_modules(self.model)

    def find_modules_again(self) -> None:
        """Lists the model's modules anew, as it may have made some on its first call."""
        self.modules = find_modules(self.model)

    def function(self, step: str) -> Callable[..., Any]:
        if isinstance(function := self.steps.get(step), WithoutModel):
            return function.function
        return functools.partial(function, self.model) if function else self.model

    def signature_of(self, step: str) -> inspect.Signature:
        function = self.function(step)
        if isinstance(function, torch.nn.Module) and type(function).__call__ is torch.nn.Module.__call__:
            function = function.forward
        return signature_of(function)

    def arguments(self, request: Arrays, interface: Interface) -> dict[str, Any]:
        return to_arguments(request, interface.inputs, interface.parameters, self.classes)

    def preprocess(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if "preprocess" not in self.steps:
            return arguments
        inputs = self.binder.call(self.function("preprocess"), arguments)
        if not isinstance(inputs, Mapping):
            raise TypeError(f"preprocess() must return a dict of keyword arguments, not a {type(inputs).__name__}")
        return inputs

    def run(self, inputs: Mapping[str, Any]) -> Any:
        return self.run_binder.call(self.function("run"), inputs)

    def postprocess(self, result: Any) -> Any:
        return self.function("postprocess")(result) if "postprocess" in self.steps else result

    def results(self, result: Any) -> Generator[Any, None, None]:
        """Yields what `run` yields, or else the one thing that it returned."""
        if not is_stream(result):
            yield result
            return
        with thread_errors_raised(), contextlib.closing(result):
            for count, value in enumerate(result):
                if count == MAX_RESPONSES:
                    raise RefusedError(f"the stream is over its limit of {MAX_RESPONSES} responses")
                yield value

    def respond(self, arguments: Mapping[str, Any], send: Callable[[Any], object]) -> bool:
        """Hands on each response as soon as it is made. Returns whether they are a stream."""
        with torch.no_grad():
            result = self.run(self.preprocess(arguments))
            with contextlib.closing(self.results(result)) as results:
                for value in results:
                    send(self.postprocess(value))
        return is_stream(result)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Runs all the steps. Returns the response, or for a stream a list of them."""
        responses: list[Any] = []
        return responses if self.respond(arguments, responses.append) else responses[0]

    @property
    def has_sequences(self) -> bool:
        return START_SEQUENCE in self.steps

    def start_sequence(self) -> None:
        with torch.no_grad():
            self.function(START_SEQUENCE)()

    def seed(self, seed: int) -> None:
        seed_everything(seed)
        self.seed_own_generators(seed)

    def seeded_arguments(self, request: Arrays, interface: Interface, seed: int | None) -> dict[str, Any]:
        arguments = self.arguments(request, interface)
        if seed is not None:
            self.seed(seed)
        return arguments

    def calls_of(self, request: Arrays, interface: Interface, seed: int | None) -> Iterator[dict[str, Any]]:
        """Yields the arguments of a request's one call, or of each call of a whole sequence, which this starts."""
        self.reset()
        for place, call in enumerate(responses_in(request, interface.has_sequences)):
            arguments = self.seeded_arguments(call, interface, seed)
            if interface.has_sequences and place == 0:
                self.start_sequence()
            yield arguments

    def answer(self, request: Arrays, interface: Interface, seed: int | None = None) -> Arrays:
        """Answers a request or a whole sequence. Several responses make one answer, as `values/streams.py` says."""
        answers = [self.answer_call(arguments, interface) for arguments in self.calls_of(request, interface, seed)]
        return joined(filter(None, answers)) if interface.has_sequences else answers[0]

    def answer_call(self, arguments: Mapping[str, Any], interface: Interface) -> Arrays:
        responses: list[Arrays] = []
        streams = self.respond(arguments, lambda result: responses.append(result_arrays(result, interface.outputs)))
        if streams != interface.streams:
            raise RefusedError("run() yields for some requests and returns for others; it must do one or the other")
        return joined(filter(None, responses)) if streams else responses[0]


def is_stream(result: Any) -> bool:
    return inspect.isgenerator(result)
