"""Exports modules, builds candidates from the graphs, checks them against PyTorch and races them."""
