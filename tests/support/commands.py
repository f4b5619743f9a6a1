"""Runs the command line in a fork of a process that has already done the slow imports."""

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from aitune_triton.server.lifetime import free_ports

ROOT = Path(__file__).parents[2]
KINDS = ROOT / "tests" / "kinds"
QUICK = ("--backend", "onnxruntime", "--device", "cpu", "--min-share", "0", "--no-perf")

_context = multiprocessing.get_context("forkserver")
PRELOADED = ["tests.support.warm_start"]
_context.set_forkserver_preload(PRELOADED)


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str

    @property
    def said(self):
        return self.out + self.err

    def ok(self):
        assert self.code == 0, self.said
        return self


def keep_graphs_in_the_glue():
    """As a default build does where they win the race and beat the ensemble, as those of a tiny model never do."""
    from aitune_triton.perf.placement import Choices

    Choices.why_not_an_ensemble = "a test wants its graphs in the glue"
    Choices._movable = lambda choices: list(choices.tuning.modules)


def without_validation():
    """For a test that serves the repository itself. Starting one more server is half of a tiny build."""
    from aitune_triton.workflow.building import Build

    Build._prove = lambda *_: None


def _child(arguments, cwd, environment, prepare, out, err):
    from aitune_triton.cli import main

    for step in prepare:
        step()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.dont_write_bytecode = True
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    main(arguments, prog_name="aitune-triton")


def run(*arguments, cwd=ROOT, prepare=(), **environment):
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        given = (list(map(str, arguments)), cwd, dict(os.environ) | environment, prepare, out, err)
        process = _context.Process(target=_child, args=given)
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        return Outcome(process.exitcode, out.read_text(), err.read_text())


@dataclass
class Serving:
    """A running `serve`, and what it printed once it was ready."""

    process: subprocess.Popen
    url: str
    metrics_url: str
    log: Path
    said: str = ""
    http_port: int = 0

    def pasted(self):
        """The output of each `curl` line and each Python call that it printed."""
        for curl, python in re.findall(r"^(curl .*)\n\n((?:.+\n)+)", self.said, re.MULTILINE):
            for command in (["sh", "-c", curl], [sys.executable, "-c", python]):
                yield subprocess.check_output(command, text=True, env=os.environ | {"no_proxy": "*"})


@contextlib.contextmanager
def serving(repository, *arguments, entries=1):
    ports, log = free_ports(), repository.with_suffix(".log")
    flags = [f"--{service}-port={port}" for service, port in vars(ports).items()]
    command = [sys.executable, "-m", "aitune_triton", "serve", repository, *flags, *arguments]
    with log.open("w") as sink, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=sink, text=True) as process:
        served = Serving(process, f"127.0.0.1:{ports.grpc}", f"http://127.0.0.1:{ports.metrics}/metrics", log)
        served.http_port = ports.http
        try:
            while served.said.count("urlopen") < entries:
                line = process.stdout.readline()
                assert line, log.read_text()
                served.said += line
            yield served
        finally:
            process.terminate()
            process.communicate()


def write_model(folder, source):
    """`source` is code, or the path of a file."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path):
        shutil.copyfile(source, folder / "model.py")
    else:
        (folder / "model.py").write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(source))


def build(folder, source, *flags, base=QUICK, prepare=()):
    """Builds `folder/repo`, whose entry is `model`."""
    write_model(folder, source)
    return run("build", "model.py", "--out", "repo", *base, *flags, cwd=folder, prepare=prepare)


def read_report(folder):
    return json.loads((folder / "report.json").read_text())


def linear(scale=1, width=4):
    """A model that answers `scale * x`."""
    return f"""
def load_model():
    layer = nn.Linear({width}, {width}, bias=False).eval()
    layer.weight.data = torch.eye({width}) * {scale}
    return layer

def sample_inputs():
    return [torch.randn(2, {width})]
"""
