"""The Python API: the jobs of the command line, on a live object."""
