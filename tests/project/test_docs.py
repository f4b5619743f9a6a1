import dataclasses
import re
import shutil
import subprocess
import sys

import pytest

from aitune_triton.cli import main
from aitune_triton.records.report import Load, Report
from tests.support.commands import QUICK, ROOT, run
from tests.support.docs import PAGES, snippets


def test_the_model_file_of_the_manual_builds(tmp_path):
    (tmp_path / "model.py").write_text("\n".join(snippets("docs/model.md", "python")))
    assert "in onnxruntime" in run("build", "model.py", "--out", "repo", *QUICK, cwd=tmp_path).ok().out


def test_the_python_api_page_runs(tmp_path):
    (tmp_path / "script.py").write_text("\n".join(snippets("docs/python-api.md", "python")))
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    run("verify", tmp_path / "model_repository").ok()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    (workflow,) = snippets("docs/ci.md", "yaml")
    subprocess.run(["actionlint", "-"], input=workflow, text=True, check=True)


def flags_of(command):
    return {flag for parameter in main.commands[command].params for flag in parameter.opts if flag.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_and_links_exist(page):
    text = page.read_text()
    for command, rest in re.findall(r"(?m)^ *(?:- run: |\$ |\.venv/bin/)?aitune-triton (\w+)(.*)$", text):
        assert set(re.findall(r"--[\w-]+", rest)) <= flags_of(command)
    for file, heading in re.findall(r"\w`?\]\((?!https:)([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), flags=re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], target


def test_the_path_of_a_request_names_code_that_exists():
    section = (ROOT / "docs" / "architecture.md").read_text().partition("## One request")[2].partition("\n## ")[0]
    steps = re.findall(r"`([\w/]+)\.py`: `([\w.]+)`", section)
    assert steps
    for module, name in steps:
        source = (ROOT / "aitune_triton" / "runtime" / f"{module}.py").read_text()
        assert all(re.search(rf"(def|class) {part}\b", source) for part in name.split(".")), name


def test_every_option_and_report_field_is_documented():
    commands, ci = ((ROOT / "docs" / name).read_text() for name in ("commands.md", "ci.md"))
    assert [flag for command in main.commands for flag in flags_of(command) if f"`{flag}" not in commands + ci] == []
    assert [f.name for cls in (Report, Load) for f in dataclasses.fields(cls) if f"`{f.name}`" not in ci] == []
