"""Rewrites of a traced program, one a file. `table` lists those that come before ONNX."""
