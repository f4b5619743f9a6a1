from aitune_triton.deploy.requirements import installable

RUNTIMES = {"onnxruntime": "1.22.0", "onnxruntime-gpu": "1.23.0", "aitune-triton": "0.1.0"}


def test_there_is_one_onnx_runtime():
    assert installable(RUNTIMES, on_gpu=True, has_extra_index=False) == ({"onnxruntime-gpu": "1.23.0"}, [])
    assert installable(RUNTIMES, on_gpu=False, has_extra_index=False) == ({"onnxruntime": "1.22.0"}, [])


def test_a_build_of_torch_is_never_changed_in_silence():
    for version in ("2.13.0+cu128", "2.13.0+cpu"):
        assert installable({"torch": version}, on_gpu=True, has_extra_index=True) == ({"torch": version}, [])
    for version, pin in (("2.13.0+cu128", "2.13.0+cu128"), ("2.13.0+cpu", "2.13.0")):
        pins, (warning,) = installable({"torch": version}, on_gpu=False, has_extra_index=False)
        assert pins == {"torch": pin}
        assert "--extra-index-url" in warning
