"""Continuous batching: each request runs its own Python, in turns, and only the calls of graphs are joined."""
