"""Says how to call an entry model."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..records.example_request import EXAMPLE_FILE, ExampleRequest, example_request
from ..records.manifest import Manifest
from ..records.report import Usage, WireTensor
from ..records.stored_calls import EntryCall
from ..runtime.specs import Field, Interface, Kind, Shape
from ..runtime.values.dtypes import DTYPES
from ..runtime.values.limits import (
    MAX_REQUEST_BYTES,
    MAX_REQUEST_TEXT_BYTES,
    MAX_RESPONSES,
    MAX_SEQUENCE_BYTES,
    MAX_SEQUENCES,
    MAX_STREAM_BYTES,
    MAX_TEXT_BYTES,
    SEQUENCE_IDLE_SECONDS,
)
from ..runtime.values.wire import input_shape, wire_shape

USUAL_ADDRESS = "127.0.0.1:8000"


def describe_usage(
    repository: Path, manifest: Manifest, calls: Sequence[EntryCall], address: str = USUAL_ADDRESS
) -> Usage:
    interface, example = manifest.interface, example_request(calls, manifest.interface)
    curl = python = None
    if example and (example.is_inline or f"{manifest.folder}/{EXAMPLE_FILE}" in manifest.checksums):
        url = f"http://{address}/v2/models/{manifest.name}/{example.endpoint}"
        file = repository / manifest.folder / EXAMPLE_FILE
        curl, python = _curl(example, url, file), _python(example, url, file)
    return Usage(
        tuple(_tensor(field, input_shape(field, interface)) for field in interface.inputs),
        tuple(_tensor(field, wire_shape(field.shape, interface.max_batch_size > 0)) for field in interface.outputs),
        tuple(_limits(interface)),
        curl,
        python,
    )


def _tensor(field: Field, shape: Shape) -> WireTensor:
    remarks = []
    if field.optional:
        remarks.append("optional")
    if not field.shape:
        remarks.append("one value a request")
    if field.kind == Kind.JSON_ROWS:
        remarks.append("one JSON text a row")
    return WireTensor(field.name, DTYPES[field.dtype].wire, shape, ", ".join(remarks))


def _limits(interface: Interface) -> Iterator[str]:
    if interface.max_batch_size:
        yield f"{interface.accepted_rows} rows a request"
    for bound in interface.bounds:
        yield f"axis {bound.axis} of {bound.input!r} from {bound.low} to {bound.high}"
    yield f"{MAX_REQUEST_BYTES >> 20} MiB a request"
    if any(field.kind in (Kind.TEXT_ROWS, Kind.STRING) for field in interface.inputs):
        yield f"{MAX_TEXT_BYTES >> 20} MiB a text, and {MAX_REQUEST_TEXT_BYTES >> 20} MiB all texts"
    if interface.has_sequences:
        yield f"{MAX_SEQUENCES} live sequences of {MAX_SEQUENCE_BYTES >> 20} MiB each"
        yield f"{SEQUENCE_IDLE_SECONDS} s between the requests of one"
    if interface.streams:
        yield f"{MAX_RESPONSES} responses and {MAX_STREAM_BYTES >> 20} MiB a stream"


def _headers(example: ExampleRequest) -> dict[str, str]:
    return {} if example.json_length is None else {"Inference-Header-Content-Length": str(example.json_length)}


def _curl(example: ExampleRequest, url: str, file: Path) -> str:
    words = ["curl", "-sSN" if example.endpoint.endswith("stream") else "-sS", url]
    words += [word for name, value in _headers(example).items() for word in ("-H", f"{name}: {value}")]
    return shlex.join(
        [*words, *(["-d", example.body.decode()] if example.is_inline else ["--data-binary", f"@{file}"])]
    )


def _python(example: ExampleRequest, url: str, file: Path) -> str:
    if example.is_inline:
        imports, body = "json", f"json.dumps({json.loads(example.body)!r}).encode()"
    else:
        imports, body = "pathlib", f"pathlib.Path({str(file)!r}).read_bytes()"
    headers = f", {_headers(example)!r}" if _headers(example) else ""
    return (
        f"import {imports}, urllib.request as web\n"
        f"request = web.Request({url!r}, {body}{headers})\n"
        "for line in web.urlopen(request): print(line.decode(errors='replace'), end='')\n"
    )
