"""What can run a graph: one folder a backend, listed in `table`."""
