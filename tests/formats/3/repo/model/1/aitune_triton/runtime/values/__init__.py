"""Python values as tensors, arrays and JSON, and back."""
