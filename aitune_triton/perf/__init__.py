"""Measures a server with perf_analyzer, searches for its best settings, and holds it to a baseline."""
