"""The file that Triton's Python backend loads; in a repository it is named `model.py`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(__file__).absolute().parent
        # The copy of the runtime in this folder wins over an installed release, and leaves no bytecode behind.
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        from aitune_triton.runtime.specs import SERVING_FILE, Role, Serving
        from aitune_triton.runtime.values.storage import read_json

        serving = read_json(folder / SERVING_FILE, Serving)
        if serving.python not in (None, python := "{}.{}".format(*sys.version_info)):
            raise RuntimeError(f"this model holds code compiled by Python {serving.python}; build it with {python}")
        if serving.threads:
            for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
                os.environ.setdefault(variable, str(serving.threads))

        from aitune_triton.runtime.serving.bundle import load_pipeline
        from aitune_triton.runtime.serving.ensemble_steps import Postprocess, Preprocess
        from aitune_triton.runtime.serving.glue import Glue

        roles: dict[Role, Any] = {Role.GLUE: Glue, Role.PREPROCESS: Preprocess, Role.POSTPROCESS: Postprocess}
        self._role = roles[serving.role](load_pipeline(folder, serving), serving, folder)

    def execute(self, requests: Sequence[Any]) -> Any:
        return self._role.execute(requests)
