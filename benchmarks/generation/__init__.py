"""Generation where each request has its own prompt and its own number of tokens."""
