import shutil

from aitune_triton.runtime.relay.held_files import HeldFiles

FILES = ("weights/model.pt", "weights/net.onnx", "source/labels.json")


def write_version(folder, text):
    shutil.rmtree(folder, ignore_errors=True)
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_rebuild_changes_nothing_that_a_worker_reads(tmp_path):
    write_version(tmp_path / "1", "old")
    held = HeldFiles(tmp_path / "1")
    assert not held.rescue_replaced_weights()
    assert (held.folder / "weights").is_symlink(), "weights are not copied for nothing"
    write_version(tmp_path / "1", "new")
    assert (held.folder / "source/labels.json").read_text() == "old"
    assert [held.rescue_replaced_weights(), held.rescue_replaced_weights()] == [True, False]
    assert [(held.folder / name).read_text() for name in FILES] == ["old"] * 3
    held.release()
    assert not held.folder.exists()
    assert [(tmp_path / "1" / name).read_text() for name in FILES] == ["new"] * 3
