"""Compares the whole export path with PyTorch, operator by operator: `python -m benchmarks.operators`."""
