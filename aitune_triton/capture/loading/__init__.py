"""Reads `model.py`, its samples and the files that it needs."""
