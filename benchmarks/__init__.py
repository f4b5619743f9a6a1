"""Measurements that are too slow or too noisy for tests. `docs/performance.md` has their results."""
