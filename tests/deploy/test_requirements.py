import pytest

from aitune_triton.deploy.requirements import installable, torch_build

RUNTIMES = {"onnxruntime": "1.22.0", "onnxruntime-gpu": "1.23.0", "aitune-triton": "0.1.0"}


def test_there_is_one_onnx_runtime():
    assert installable(RUNTIMES, on_gpu=True, has_extra_index=False) == ({"onnxruntime-gpu": "1.23.0"}, [])
    assert installable(RUNTIMES, on_gpu=False, has_extra_index=False) == ({"onnxruntime": "1.22.0"}, [])


@pytest.mark.parametrize("build", ["cpu", "cu128"])
def test_a_published_build_of_torch_needs_no_option(build):
    versions = {"torch": f"2.13.0+{build}", "torchvision": f"0.28.0+{build}"}
    assert torch_build(versions) == build
    assert installable(versions, True, has_extra_index=False) == ({"torch": "2.13.0", "torchvision": "0.28.0"}, [])
    assert installable(versions, True, has_extra_index=True) == (versions, [])


@pytest.mark.parametrize("versions", [{"torch": "2.13.0a0+nv26.08"}, {"torch": "2.13.0", "kernels": "1.0+cu128"}])
def test_any_other_build_keeps_its_pin_and_gets_a_warning(versions):
    pins, (warning,) = installable(versions, on_gpu=True, has_extra_index=False)
    assert (pins, torch_build(versions)) == (versions, None)
    assert "--extra-index-url" in warning
