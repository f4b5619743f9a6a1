"""Keeps the calls that a module gets."""
