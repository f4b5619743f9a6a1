"""Faults, overload and stopping, for both layouts. The glue's graph is a Triton model too, which is its harder case."""

import contextlib
import http.client
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc as triton
import yaml
from tritonclient.utils import InferenceServerException

from aitune_triton.deploy.resources import resources_for
from aitune_triton.records.manifest import read_manifests
from tests.server.image import as_in_the_image
from tests.support import slow
from tests.support.clients import wait_until
from tests.support.commands import build, read_report, run, serving

pytestmark = pytest.mark.xdist_group("production")

MAX_QUEUE, TIME_LIMIT = 48, 6


@pytest.fixture(scope="module", params=["ensemble", "glue"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    flags = [f"--layout={request.param}", f"--max-queue={MAX_QUEUE}", f"--time-limit={TIME_LIMIT}"]
    build(folder, slow.SOURCE, *flags, "--max-batch-size=4", "--triton-release=27.01").ok()
    assert read_report(folder)["layout"] == request.param
    run("package", folder / "repo", "--out", folder / "deploy").ok()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IS_SERVED", "1")
        yield folder


@pytest.fixture(scope="module")
def image(folder):
    with as_in_the_image(folder) as served:
        yield served


@pytest.fixture
def client(image):
    with triton.InferenceServerClient(image.url) as client:
        yield client


def outcome(client, *arguments, **options):
    try:
        return slow.ask(client, *arguments, **options)
    except InferenceServerException as error:
        return f"{error.status()} {error.message()}"


def http_connection(served):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", served.http_port))


def test_a_newer_release_gets_a_warning_and_its_image(folder):
    assert any("27.01 is newer than any known" in note for note in read_report(folder)["warnings"])
    assert "tritonserver:27.01-py3" in (folder / "deploy" / "Dockerfile").read_text()


def test_the_counters_move_for_a_request_inside_a_contract_and_one_outside(folder, image, client):
    def counts():
        calls = (slow.metric(image.metrics_url, "aitune_module_calls_total", f'"{r}"') for r in ("graph", "pytorch"))
        return *calls, slow.metric(image.metrics_url, "aitune_refusals_total", "no_graph")

    time.sleep(0.5)  # The warm-up is counted too.
    graph, pytorch, refused = counts()
    assert outcome(client, token=3) == 6
    assert isinstance(outcome(client, token=10), str)
    is_glue = read_report(folder)["layout"] == "glue"
    wait_until(lambda: counts() == (graph + 1, pytorch + is_glue, refused + (not is_glue)), seconds=20)


def test_code_that_exits_fails_only_its_own_request(folder, client):
    with ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(lambda seconds: outcome(client, seconds), [0.1, 0, slow.EXIT, 0, 0]))
    failure = answers.pop(2)
    assert "sys.exit(3)" in failure
    assert str(folder) not in failure
    assert answers == [2] * 4


def test_the_work_of_clients_that_gave_up_is_dropped(folder, client):
    if read_report(folder)["layout"] == "ensemble":
        pytest.skip("an ensemble drops it between steps, as Triton does not pass a cancellation on to a step")
    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(lambda _: outcome(client, 0.2, client_timeout=0.5), range(40)))
    assert sum("DEADLINE" in str(answer) for answer in answers) > 30
    start = time.monotonic()
    assert outcome(client) == 2
    assert time.monotonic() - start < 40 * 0.2 / 2


def test_an_ensemble_drops_cancelled_work_between_its_steps(folder, image, client):
    def served_by(step):
        return slow.metric(image.metrics_url, "nv_inference_request_success", f'"model__{step}"')

    if read_report(folder)["layout"] == "glue":
        pytest.skip("a glue has no steps")
    first, last = served_by("preprocess"), served_by("postprocess")
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda _: outcome(client, 0.6, client_timeout=0.3), range(3)))
    assert all("DEADLINE" in answer for answer in answers)
    assert outcome(client) == 2
    wait_until(lambda: served_by("preprocess") == first + 4 and served_by("postprocess") > last, seconds=20)
    assert served_by("postprocess") == last + 1


def test_a_full_queue_answers_at_once(client):
    with ThreadPoolExecutor(200) as pool:
        answers = list(pool.map(lambda _: outcome(client, 0.02), range(200)))
    refusals = [answer for answer in answers if answer != 2]
    assert 0 < len(refusals) <= 200 - MAX_QUEUE
    assert all("UNAVAILABLE" in refusal and "overloaded" in refusal for refusal in refusals)


def test_large_requests_fit_the_memory_that_the_files_grant(folder, image, client):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: outcome(client, width=10_000_000), range(2))) == [2, 2]
    family = psutil.Process(image.process.pid).children(recursive=True)
    regions = {m.path for member in family for m in member.memory_maps() if m.path.startswith("/dev/shm/aitune_")}
    shared_mib = sum(Path(region).stat().st_size for region in regions) / 2**20
    granted = yaml.safe_load((folder / "deploy" / "compose.yaml").read_text())["services"]["triton"]["shm_size"]
    assert 38 < shared_mib < int(granted[:-1])
    deployment = next(yaml.safe_load_all((folder / "deploy" / "kubernetes.yaml").read_text()))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    used_mib = sum(member.memory_full_info().pss for member in family) / 2**20
    assert used_mib / 2 < int(container["resources"]["requests"]["memory"][:-2]) < used_mib * 8
    assert used_mib < int(container["resources"]["limits"]["memory"][:-2])


def test_an_ensemble_outlives_a_step_that_hangs(folder, client):
    if read_report(folder)["layout"] == "glue":
        pytest.skip("tests/runtime/relay/test_served_faults.py does this to a glue")
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda seconds: outcome(client, seconds), [slow.HANG, 0, 0]))
    assert f"time limit of {TIME_LIMIT} s" in answers[0]
    assert answers[1:] == [2, 2]


def assert_drains(served):
    """With requests waiting over both protocols, an idle connection, and clients that never let up."""
    is_over = threading.Event()

    def over_http(seconds):
        with http_connection(served) as connection:
            return slow.ask_over_http(connection, seconds)

    def never_letting_up():
        with http_connection(served) as connection, contextlib.suppress(OSError, http.client.HTTPException):
            while not is_over.is_set():
                slow.ask_over_http(connection)

    def never_letting_up_over_grpc():
        answers = []
        with triton.InferenceServerClient(served.url) as client:
            while not is_over.wait(0.01):
                answers.append(outcome(client, 0.05))
        return answers

    with (
        http_connection(served) as idle,
        triton.InferenceServerClient(served.url) as client,
        ThreadPoolExecutor(44) as pool,
    ):
        assert slow.ask_over_http(idle) == 2
        accepted = [pool.submit(over_http, 0.9)]
        accepted += [pool.submit(over_http, 0.1) if n % 2 else pool.submit(outcome, client, 0.1) for n in range(40)]
        pool.submit(never_letting_up)
        steady = [pool.submit(never_letting_up_over_grpc) for _ in range(2)]
        try:
            accepted[0].result()  # Meanwhile the others have arrived, and wait.
            served.process.terminate()
            wait_until(lambda: not answers_probes(served), seconds=20)
            assert not all(request.done() for request in accepted)
            assert [request.result() for request in accepted] == [2] * 41
            assert served.process.wait(20) == 0, served.log.read_text()
        finally:
            is_over.set()
    refusals = [answer for client in steady for answer in client.result() if answer != 2]
    assert all("UNAVAILABLE" in refusal for refusal in refusals)
    assert any("the server is stopping" in refusal for refusal in refusals)


def answers_probes(served):
    with http_connection(served) as connection, contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == http.client.OK
    return False


def test_the_image_drains_on_sigterm_and_ends_when_a_python_process_dies(folder, image):
    """It is the last to use that server, which can only end once. Each layout ends it in one of the two ways."""
    family = psutil.Process(image.process.pid).children(recursive=True)
    if read_report(folder)["layout"] == "glue":
        assert_drains(image)
    else:
        next(member for member in family if member.name().startswith("triton_python")).kill()
        assert image.process.wait(30) == 1
        assert not answers_probes(image)
    wait_until(lambda: not any(member.is_running() and member.status() != "zombie" for member in family), seconds=20)


def test_serve_drains_on_sigterm(folder):
    if read_report(folder)["layout"] == "glue":
        pytest.skip("the image drains a glue with the same code")
    with serving(folder / "repo") as served:
        assert_drains(served)


def test_sizes_follow_the_instances_that_an_operator_sets(folder, tmp_path):
    repository, manifests = shutil.copytree(folder / "repo", tmp_path / "repo"), read_manifests(folder / "repo")
    before = resources_for(repository, manifests, 1 << 30)
    for config in repository.glob("*/config.pbtxt"):
        config.write_text(config.read_text().replace("count: 1", "count: 32"))
    after = resources_for(repository, manifests, 1 << 30)
    assert after.shared_mib > 30 * before.shared_mib
    assert after.requested_mib > 16 * before.requested_mib
    assert (before.requested_cores, before.most_cores, after.requested_cores, after.most_cores) == (1, 2, 8, 64)
