"""The code that runs inside Triton. It is copied as it is into each Python model, so it imports nothing above it."""
