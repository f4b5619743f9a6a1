"""The file that Triton's Python backend loads; in a repository it is named `model.py`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class TritonPythonModel:
    """Triton's side of a Python model. The user's code runs in a worker process."""

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(__file__).absolute().parent
        # The copy of the runtime in this folder wins over an installed release, and leaves no bytecode behind.
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        from aitune_triton.runtime.relay.relay import Relay

        self._relay = Relay(folder, json.loads(args["model_config"]))

    def execute(self, requests: Sequence[Any]) -> None:
        self._relay.execute(requests)

    def finalize(self) -> None:
        self._relay.stop()
