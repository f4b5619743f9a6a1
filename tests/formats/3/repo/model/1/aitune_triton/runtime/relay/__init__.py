"""Runs in Triton's own Python process: admits requests, and keeps the worker alive. It imports no torch."""
