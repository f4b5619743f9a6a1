class RefusedError(ValueError):
    """A request that is not answered. The message is for the client: it names the input and the limit."""
