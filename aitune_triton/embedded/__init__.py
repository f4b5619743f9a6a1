"""Python-based `onnxruntime` and `tensorrt` backends, for a Triton that has only the Python backend."""
