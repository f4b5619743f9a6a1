"""Writes the files that take a repository to Docker and Kubernetes."""
