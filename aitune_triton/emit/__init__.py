"""Writes the model repository, and publishes it."""
