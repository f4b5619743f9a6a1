"""The Python models that Triton runs."""
