"""Builds, serves and checks generated programs: `python -m benchmarks.programs`."""
