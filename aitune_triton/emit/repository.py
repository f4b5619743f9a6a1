"""Writes a whole repository into an empty folder."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..machine import file_digest
from ..releases import Release
from ..results.capture import Survey, UserModel
from ..results.manifest import CALLS_FILE, MANIFEST_FILE, VERSION_FOLDER, Manifest
from ..results.report import ServedModel
from ..results.tuning import Tuning
from ..runtime.bundle import SOURCE_FOLDER
from ..runtime.specs import SERVING_FILE, Serving
from ..runtime.storage import write_json
from ..stored_calls import EntryCall, size_in_bytes, write_calls
from .bundling import write_bundle
from .configs import write_config
from .layout import plan_models

_MOST_STORED_BYTES = 32 << 20


@dataclass(frozen=True)
class Emitted:
    manifest: Manifest
    models: tuple[ServedModel, ...]
    notes: tuple[str, ...]


def write_repository(
    folder: Path, name: str, model: UserModel, survey: Survey, tuning: Tuning, release: Release, python_threads: int
) -> Emitted:
    bundle_folder = folder / "bundle of the Python models"
    bundle = write_bundle(bundle_folder, model)
    serving = Serving("glue", survey.interface, bundle.source_file, bundle.model_is_saved, python_threads, {})
    plans = plan_models(name, survey, tuning, serving)
    for plan in plans:
        version = folder / plan.name / VERSION_FOLDER
        if plan.graph:
            shutil.copytree(plan.graph.path.parent, version)
        elif plan.serving:
            shutil.copytree(bundle_folder, version, copy_function=_link_if_large)
            write_json(version / SERVING_FILE, plan.serving)
        else:
            version.mkdir(parents=True)
        write_config(version.parent, plan, survey.calls, release)
    shutil.rmtree(bundle_folder)
    write_calls(folder / name / VERSION_FOLDER / CALLS_FILE, _worth_storing(survey.calls))
    python_model = next(plan.name for plan in plans if plan.serving)
    manifest = Manifest(
        name=name,
        layout=tuning.layout,
        models=tuple(plan.name for plan in plans),
        interface=survey.interface,
        tolerance=tuning.tolerance,
        triton_release=release.name,
        plans={plan.name: plan.graph.built_with for plan in plans if plan.graph and plan.graph.built_with},
        accept_file=f"{python_model}/{VERSION_FOLDER}/{SOURCE_FOLDER}/{bundle.source_file}" if model.accept else None,
        checksums={
            str(path.relative_to(folder)): file_digest(path) for path in sorted(folder.rglob("*")) if path.is_file()
        },
    )
    write_json(folder / name / VERSION_FOLDER / MANIFEST_FILE, manifest)
    candidates = {
        file.path: module.candidate for module in tuning.modules for graph in module.graphs for file in graph.files
    }
    models = tuple(
        ServedModel(
            plan.name,
            plan.backend,
            plan.graph.module if plan.graph else None,
            candidates[plan.graph.path] if plan.graph else None,
            plan.max_batch_size,
            plan.why_not_merged,
        )
        for plan in plans
    )
    return Emitted(manifest, models, bundle.notes)


def _link_if_large(source: str, target: str) -> None:
    """An ensemble's two Python steps then share one copy of the weights."""
    try:
        (os.link if Path(source).stat().st_size > 1 << 20 else shutil.copyfile)(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _worth_storing(calls: Sequence[EntryCall]) -> list[EntryCall]:
    stored: list[EntryCall] = []
    total = 0
    for call in calls:
        size = size_in_bytes(call.request) + size_in_bytes(call.answer)
        if not stored or total + size <= _MOST_STORED_BYTES:
            stored.append(call)
            total += size
    return stored
