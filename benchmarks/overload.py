"""Sends an entry three times what it can answer, from clients that do not wait for each other and give up after 2 s."""

import asyncio
import collections
import itertools
import statistics
import time

import tritonclient.grpc.aio as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from aitune_triton.runtime.values.wire import to_wire

_TIMEOUT, _TIMES_CAPACITY, _SECONDS = 2, 3, 15


async def _ask(client, entry, inputs, timeout=None):
    """Returns what became of one request, and its seconds."""
    start = time.monotonic()
    try:
        await client.infer(entry.name, inputs, client_timeout=timeout)
        outcome = "answered"
    except InferenceServerException as error:
        outcome = {"StatusCode.UNAVAILABLE": "refused", "StatusCode.DEADLINE_EXCEEDED": "late"}[error.status()]
    return outcome, time.monotonic() - start


async def _closed_loop(client, entry, inputs, clients, seconds):
    end, latencies = time.monotonic() + seconds, []

    async def keep_asking():
        while time.monotonic() < end:
            latencies.append((await _ask(client, entry, next(inputs)))[1])

    await asyncio.gather(*(keep_asking() for _ in range(clients)))
    return latencies


async def _open_loop(client, entry, inputs, rate):
    start, asked = time.monotonic(), []
    for number in range(round(rate * _SECONDS)):
        await asyncio.sleep(max(0, start + number / rate - time.monotonic()))
        asked.append(asyncio.create_task(_ask(client, entry, next(inputs), _TIMEOUT)))
    return asked, time.monotonic() - start


async def _overload(entry, requests):
    def as_inputs(request):
        arrays = to_wire(request, entry.interface.max_batch_size > 0).items()
        return [triton.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a) for n, a in arrays]

    inputs = itertools.cycle(map(as_inputs, requests))
    async with triton.InferenceServerClient(entry.url) as client:
        usual = statistics.median(await _closed_loop(client, entry, inputs, 1, 3))
        capacity = len(await _closed_loop(client, entry, inputs, 8, 5)) / 5
        asked, seconds = await _open_loop(client, entry, inputs, capacity * _TIMES_CAPACITY)
        ended = time.monotonic()
        while (reply := await _ask(client, entry, next(inputs)))[0] != "answered" or reply[1] > 2 * usual:
            await asyncio.sleep(0.05)
        recovery, outcomes = time.monotonic() - ended, await asyncio.gather(*asked)
    counts = collections.Counter(outcome for outcome, _ in outcomes)
    refusals = [seconds for outcome, seconds in outcomes if outcome == "refused"] or [0]
    share = counts["answered"] / seconds / capacity
    print(
        f"Capacity {capacity:.0f} a second; sent {len(asked) / seconds:.0f} a second: {dict(counts)}. "
        f"In time: {share:.0%} of capacity. Median refusal {1e3 * statistics.median(refusals):.1f} ms. "
        f"Back to the usual latency after {recovery:.1f} s."
    )
    return share, recovery


def overload(entry, requests):
    """Returns the share of its capacity that the entry answered in time, and the seconds that it took to recover."""
    return asyncio.run(_overload(entry, requests))
