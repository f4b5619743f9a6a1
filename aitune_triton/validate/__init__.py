"""Checks a repository's files, and its served answers against PyTorch's."""
