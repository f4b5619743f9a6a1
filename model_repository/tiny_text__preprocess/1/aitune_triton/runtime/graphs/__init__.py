"""Sends a module's call to a graph that was proven for it."""
