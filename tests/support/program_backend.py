"""A whole backend, which starts from a `torch.export` program and knows nothing of ONNX."""

import json

import numpy as np
import torch

from aitune_triton.backends.base import Backend, Compiled, SourceFormat
from aitune_triton.runtime.graphs.hardware import torch_version
from aitune_triton.runtime.specs import Needs, Port
from aitune_triton.runtime.values.dtypes import dtype_name


class ProgramRunner:
    def __init__(self, path, device, threads):
        extra = {"ports": ""}
        self.module = torch.export.load(path, extra_files=extra).module()
        sides = json.loads(extra["ports"])
        self.inputs, self.outputs = ([Port(name, dtype, tuple(shape)) for name, dtype, shape in side] for side in sides)

    def __call__(self, feed):
        with torch.no_grad():
            made = self.module(*(feed[port.name] for port in self.inputs))
        return {port.name: tensor for port, tensor in zip(self.outputs, made, strict=True)}


class Programs(Backend):
    name = "programs"
    title = "Exported programs"
    source = SourceFormat.PROGRAM
    file_name = "model.pt2"
    runner = f"{__name__}:ProgramRunner"

    def compile(self, job):
        program = torch.export.load(job.source)
        given = program.graph.find_nodes(op="placeholder")[-len(job.inputs) :]
        sides = [
            [describe(name, node.meta["val"]) for name, node in zip(names, nodes, strict=True)]
            for names, nodes in ((job.inputs, given), (job.outputs, program.graph.output_node().args[0]))
        ]
        job.folder.mkdir()
        torch.export.save(program, job.folder / self.file_name, extra_files={"ports": json.dumps(sides)})
        runner = self.open_runner(job.folder / self.file_name, job.device)
        with np.load(job.feeds[0]) as feed:
            runner({name: torch.from_numpy(array) for name, array in feed.items()})
        needs = Needs(torch=torch_version())
        return Compiled(job.folder / self.file_name, tuple(runner.inputs), tuple(runner.outputs), needs=needs)


def describe(name, tensor):
    return name, dtype_name(tensor.dtype), [size if isinstance(size, int) else -1 for size in tensor.shape]
