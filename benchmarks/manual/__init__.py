"""Runs the commands of the manual."""
