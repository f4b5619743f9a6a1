"""Runs the user's code, in a process of its own."""
