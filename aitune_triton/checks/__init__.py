"""Compares answers, and tests whether rows are independent."""
