import json
import re
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton

from aitune_triton.server.lifetime import free_ports
from tests.support.clients import connected, infer, is_ready, wait_until
from tests.support.commands import linear, run, serving, write_model


def test_inspect_prints_a_table_or_clean_json(tmp_path):
    write_model(tmp_path, "print('noise')\n" + linear())
    assert "Linear" in run("inspect", "model.py", cwd=tmp_path).ok().out
    (module,) = json.loads(run("inspect", "model.py", "--json", cwd=tmp_path).ok().out)["modules"]
    assert module["execution_count"] == 10


def test_doctor_covers_the_server_and_both_backends():
    said = run("doctor").ok().out.lower()
    assert all(subject in said for subject in ("tritonserver", "perf_analyzer", "onnx", "tensorrt"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_serve_answers_on_loopback_and_leaves_no_process(stop, doubler):
    ports = free_ports()
    flags = [f"--{service}-port={port}" for service, port in vars(ports).items()]
    command = [sys.executable, "-m", "aitune_triton", "serve", doubler, *flags]
    with subprocess.Popen(command) as process, triton.InferenceServerClient(f"127.0.0.1:{ports.grpc}") as client:
        try:
            wait_until(lambda: is_ready(client))
            assert infer(client, {"input": np.ones((1, 4), "f")})["output"].tolist() == [[2] * 4]
            children = psutil.Process(process.pid).children(recursive=True)
            sockets = [c for child in children for c in child.net_connections() if c.status == psutil.CONN_LISTEN]
            assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} == {"127.0.0.1"}
        finally:
            process.send_signal(stop)
    assert process.returncode == (-stop if stop == signal.SIGKILL else 0)
    wait_until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_verify_passes_on_its_own_server(doubler):
    assert "model, version 1" in run("verify", doubler).ok().out


def test_verify_names_changed_and_missing_files(copy_of_doubler):
    next(copy_of_doubler.rglob("model.onnx")).write_bytes(b"other")
    (copy_of_doubler / "model" / "1" / "serving.json").unlink()
    outcome = run("verify", copy_of_doubler)
    assert outcome.code == 1
    assert "model.onnx" in outcome.err
    assert "serving.json" in outcome.err


def test_verify_catches_a_server_that_answers_otherwise(doubler, copy_of_doubler):
    entry = copy_of_doubler / "model" / "1" / "aitune_triton" / "runtime" / "worker" / "glue.py"
    negating = "response_to_wire = lambda got, *rest, right=response_to_wire: right({'output': -got['output']}, *rest)"
    entry.write_text(entry.read_text() + negating)
    with connected(copy_of_doubler) as client:
        outcome = run("verify", doubler, "--url", client.server.url)
    assert outcome.code == 1
    assert "not PyTorch's" in outcome.err


def test_an_operators_edits_are_named_and_a_dead_python_process_ends_serve(copy_of_doubler):
    config = copy_of_doubler / "model" / "config.pbtxt"
    config.write_text(config.read_text().replace("max_queue_delay_microseconds: 0", "max_queue_delay_microseconds: 64"))
    with serving(copy_of_doubler) as served:
        assert "model/config.pbtxt has been edited" in run("verify", copy_of_doubler, "--url", served.url).ok().err
        children = psutil.Process(served.process.pid).children(recursive=True)
        next(child for child in children if child.name().startswith("triton_python")).kill()
        assert served.process.wait(120) == 1
    assert "does not replace it" in served.log.read_text()


def test_the_counters_tell_a_graph_from_pytorch(doubler):
    def count(route):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(served.metrics_url) as reply:
            found = re.search(rf'aitune_module_calls_total{{.*route="{route}".*}} (\d+)', reply.read().decode())
        return found and int(found[1])

    with serving(doubler) as served, triton.InferenceServerClient(served.url) as client:
        for value in (1, 2, np.nan):
            infer(client, {"input": np.full((1, 4), value, "f")})
        wait_until(lambda: (count("graph"), count("pytorch")) == (2, 1), seconds=30)


def test_a_newer_format_is_refused(copy_of_doubler):
    path = copy_of_doubler / "model" / "1" / "aitune-manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    outcome = run("verify", copy_of_doubler)
    assert outcome.code == 2
    assert "99" in outcome.err
