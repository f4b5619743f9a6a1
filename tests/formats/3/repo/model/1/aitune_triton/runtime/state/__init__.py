"""The one walker of a model's state, and what is made of it: snapshots, digests and the guard of a graph."""
