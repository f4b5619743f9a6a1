"""This machine: its devices, files, libraries and child processes."""
