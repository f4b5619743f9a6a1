"""Finds, starts, calls and stops Triton."""
