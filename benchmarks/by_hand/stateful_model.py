"""The voice activity example as one would serve it by hand: a Python-backend model with a dict of states."""

import json
import runpy

import torch
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        example = json.loads(args["model_config"])["parameters"]["example"]["string_value"]
        self.model = runpy.run_path(example)["load_model"]().eval()
        self.states = {}

    def execute(self, requests: list) -> list:
        return list(map(self.answer, requests))

    @torch.inference_mode()
    def answer(self, request):
        model, name = self.model, request.correlation_id()
        if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            model.reset()
        else:
            model.overlap, model.hidden = self.states[name]
        speech = model(torch.from_numpy(pb_utils.get_input_tensor_by_name(request, "sound").as_numpy()))["speech"]
        self.states[name] = model.overlap, model.hidden
        if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            del self.states[name]
        return pb_utils.InferenceResponse([pb_utils.Tensor("speech", speech.numpy())])
