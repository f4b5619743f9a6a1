"""Loads the user's model, runs it, and writes down what it does."""
