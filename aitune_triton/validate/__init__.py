"""Runs a real Triton, and checks and measures what it serves."""
