"""The order of the stages, for each job. The command line and the Python API both call these."""
