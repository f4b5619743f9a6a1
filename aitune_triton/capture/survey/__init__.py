"""Runs the samples and probes around them, to learn how the model may be served."""
