"""Gets from a recorded call to the files that backends compile: from an earlier build's trace, or by tracing."""

import functools
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from ..backends.base import SourceFormat
from ..errors import AttemptFailedError
from ..export.flat_module import Variables
from ..export.formats import WRITERS
from ..export.onnx_adoption import adopt_file
from ..export.onnx_export import translate, write_translation
from ..export.sources import Source
from ..export.trace import Trace, observe_call, trace_module
from ..records.capture import CallGroup, RecordedCall, Recording
from ..records.inspection import display_path
from ..runtime.onnx_module import OnnxModule
from .context import TuningContext
from .row_mixing import why_trace_mixes_rows
from .trace_cache import TraceCache

logger = logging.getLogger(__name__)

Sources = dict[SourceFormat, Source | AttemptFailedError]


@dataclass(frozen=True)
class Written:
    """A trace with its files."""

    trace: Trace
    sources: Sources
    why_rows_mix: str | None = None
    keep: Callable[[], None] | None = None
    """Keeps the trace for later builds. It is to be called once its graph is proven."""


class Tracer:
    """Traces the calls of one module."""

    def __init__(self, recording: Recording, context: TuningContext, cut_at: Mapping[str, torch.nn.Module] | None):
        self._module, self._path = recording.module, recording.path
        self._context = context
        self._cut_at = cut_at
        self._formats = {backend.source for backend in context.target.backends}
        self.has_a_trace = False

    def ways(
        self, group: CallGroup, example: RecordedCall, variables: Variables, check: Callable[[Trace], None]
    ) -> Iterator[Written]:
        """Yields a kept trace if there is one, then a new one. `check` may refuse that before it is written."""
        module, path, context = self._module, self._path, self._context
        if isinstance(module, OnnxModule):
            release, folder = context.target.release, Path(tempfile.mkdtemp(dir=context.scratch))
            trace, source = adopt_file(module, path, group, example, context.classes, release, folder)
            yield Written(trace, {SourceFormat.ONNX: source})
            return
        eager, cache = observe_call(module, group, example, context.classes), None
        if context.traces and self._formats == {SourceFormat.ONNX}:
            call = (group.signature, group.tensor_names, group.number_names, example.sizes, variables)
            group.enter_state()
            cache = TraceCache(context.traces, module, (call, self._cut_at and list(self._cut_at)), eager)
        if cache and (found := cache.find()):
            logger.info("Putting the weights of %s into the trace of an earlier build", display_path(path))
            trace, translation, why_rows_mix = found
            source = write_translation(translation, trace, module, path, context.scratch)
            self.has_a_trace = True
            yield Written(trace, {SourceFormat.ONNX: source}, why_rows_mix)
        logger.info("Exporting %s, from %s", display_path(path), example.origin)
        trace = trace_module(module, group, example, variables, context.classes, self._cut_at, eager)
        check(trace)
        self.has_a_trace = True
        yield self._written_to_keep(trace, cache) if cache else self._written(trace)

    def _written_to_keep(self, trace: Trace, cache: TraceCache) -> Written:
        translation = translate(trace, self._module)
        why_rows_mix = why_trace_mixes_rows(trace)
        kept = cache.without_weights(trace, translation, why_rows_mix)
        source = write_translation(translation, trace, self._module, self._path, self._context.scratch)
        keep = functools.partial(cache.keep, kept) if kept else None
        return Written(trace, {SourceFormat.ONNX: source}, why_rows_mix, keep)

    def _written(self, trace: Trace) -> Written:
        sources: Sources = {}
        for source_format, write in WRITERS.items():
            if source_format in self._formats:
                try:
                    sources[source_format] = write(trace, self._module, self._path, self._context.scratch)
                except AttemptFailedError as error:
                    sources[source_format] = error
        failures = [source for source in sources.values() if isinstance(source, AttemptFailedError)]
        if len(failures) == len(sources):
            raise failures[-1]
        return Written(trace, sources, why_trace_mixes_rows(trace))
