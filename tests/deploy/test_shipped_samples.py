"""Of the user's samples, an image holds only those that it runs while it loads."""

import shutil
import zipfile

import pytest

from tests.support.commands import build, run, without_validation

SOURCE = """
def load_model():
    return nn.Linear(1, 1)

def run(model, text):
    return model(torch.tensor([[float(len(row))] for row in text]))

def sample_inputs():
    return [{"text": ["patient " + name.upper()]} for name in ("annabel", "bob", "carol")]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    build(folder, SOURCE, base=("--backend=torch", "--device=cpu", "--no-perf"), prepare=[without_validation]).ok()
    return folder / "repo"


def names_in(files):
    contents = []
    for file in (file for file in files if file.is_file()):
        contents.append(file.read_bytes())
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents += map(archive.read, archive.namelist())
    return [name for name in ("ANNABEL", "BOB", "CAROL") if any(name.encode() in content for content in contents)]


def test_the_copy_holds_two_samples_and_package_says_which(repository, tmp_path):
    assert len(names_in(repository.rglob("*"))) == 3
    said = run("package", repository, "--out", tmp_path).ok().out
    assert all(words in said for words in ("first-call.pickle holds sample 1.", "model/warmup holds sample 2."))
    assert names_in([*tmp_path.glob("model_repository/**/*"), *tmp_path.glob("upkeep/*")]) == ["ANNABEL", "BOB"]
    outcome = run("verify", tmp_path / "model_repository")
    assert (outcome.code, "holds no samples" in outcome.err) == (2, True)


def test_an_image_that_is_built_from_the_repository_itself_ignores_the_rest(repository, tmp_path):
    in_place = shutil.copytree(repository, tmp_path / "model_repository")
    run("package", in_place, "--out", tmp_path).ok()
    ignored = {tmp_path / line for line in (tmp_path / ".dockerignore").read_text().splitlines()}
    assert names_in(set(in_place.rglob("*")) - ignored) == ["ANNABEL", "BOB"]
