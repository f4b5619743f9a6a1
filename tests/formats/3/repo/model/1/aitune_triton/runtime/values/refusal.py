class RefusedError(ValueError):
    """Refuses one request, with status 400. The message is for the client: name the input and the limit."""
