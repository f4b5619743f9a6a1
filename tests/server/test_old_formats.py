"""The models of formats 1 and 2 cannot say when their work is done."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as triton

from aitune_triton.records.manifest import CALLS_FILE, read_manifests
from aitune_triton.records.stored_calls import read_calls
from aitune_triton.server.lifetime import Server
from tests.support.commands import serving
from tests.support.formats import stored_repository


@pytest.mark.parametrize("version", ["1", "2"])
def test_they_answer_until_their_clients_are_done_and_then_stop(version, tmp_path):
    repository = stored_repository(version, tmp_path)
    manifest = read_manifests(repository)[0]
    call = read_calls(repository / manifest.folder / CALLS_FILE)[0]
    with serving(repository) as served, triton.InferenceServerClient(served.url) as client:
        entry = Server(served.url, "").entry(manifest)
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda _: entry.send(client, call.request), range(200))
            next(answers)
            served.process.terminate()
            assert all(answer.keys() == call.answer.keys() for answer in answers)
        assert served.process.wait(25) == 0, served.log.read_text()
