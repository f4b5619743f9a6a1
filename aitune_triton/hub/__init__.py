"""Writes a `model.py` for a checkpoint in Hugging Face's format."""
