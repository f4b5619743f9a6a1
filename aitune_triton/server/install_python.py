"""Installs conda-forge's Python into `SCRATCH/python`. Run as a script, with no imports of ours:

install_python.py FOLDER_OF_RATTLER VERSION SCRATCH FINAL_FOLDER
"""

import asyncio
import importlib
import sys
from pathlib import Path


async def install(rattler_folder: str, version: str, scratch: str, final_folder: str) -> None:
    sys.path.insert(0, rattler_folder)
    rattler = importlib.import_module("rattler")
    records = await rattler.solve(
        ["conda-forge"],
        [f"python {version}.*"],
        gateway=rattler.Gateway(cache_dir=Path(scratch, "index")),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        Path(scratch, "python"),
        cache_dir=Path(scratch, "packages"),
        alternative_target_prefix=final_folder,
        show_progress=False,
    )


if __name__ == "__main__":
    asyncio.run(install(*sys.argv[1:]))
