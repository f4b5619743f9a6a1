"""A model of the Python backend that runs the samples of the `source.py` beside it. Only its memory is measured."""

import inspect
import runpy
from pathlib import Path

import torch


class TritonPythonModel:
    @torch.inference_mode()
    def initialize(self, _: dict[str, str]) -> None:
        source = runpy.run_path(str(Path(__file__).with_name("source.py")))
        self.model = source["load_model"]()
        for sample in source["sample_inputs"]():
            if inspect.isgenerator(result := source["run"](self.model, **sample)):
                list(result)

    def execute(self, _: list) -> list:
        raise NotImplementedError
