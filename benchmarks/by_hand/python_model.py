"""A Python-backend model as one would write it by hand, around one function of a `model.py`."""

import json
import locale
import runpy

import numpy as np
import torch
import triton_python_backend_utils as pb_utils


def to_numpy(value: torch.Tensor | list[str]) -> np.ndarray:
    array = np.array([row.encode() for row in value], object) if isinstance(value, list) else value.cpu().numpy()
    return array[:, None] if array.ndim == 1 else array


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")  # Triton's Python reads files as ASCII, and PyTorch has others.
        config = json.loads(args["model_config"])
        settings = {key: value["string_value"] for key, value in config["parameters"].items()}
        self.function = runpy.run_path(settings["file"])[settings["factory"]](settings["example"])
        self.inputs = [tensor["name"] for tensor in config["input"]]
        self.merges = settings["merges"] == "True"

    def execute(self, requests: list) -> list:
        groups = [requests] if self.merges else [[request] for request in requests]
        return [response for group in groups for response in self.answer(group)]

    @torch.inference_mode()
    def answer(self, requests: list) -> list:
        parts = [[pb_utils.get_input_tensor_by_name(r, name).as_numpy() for r in requests] for name in self.inputs]
        outputs = {name: to_numpy(value) for name, value in self.function(*map(np.concatenate, parts)).items()}
        edges = np.cumsum([0, *map(len, parts[0])])
        return [
            pb_utils.InferenceResponse(
                [pb_utils.Tensor(name, a[edges[n] : edges[n + 1]]) for name, a in outputs.items()]
            )
            for n in range(len(requests))
        ]
