"""Limits that lie above real use. Past them, a quick refusal is better than a slow failure."""

MOST_NESTING = 32
"""Levels of dicts, lists and objects in a sample, a result or a module's arguments."""

MOST_TENSORS = 4096
"""Tensors in one of those."""

MOST_REQUEST_BYTES = 512 << 20
MOST_TEXT_BYTES = 4 << 20
"""Of one row of text: a tokeniser would hold up every other request for as long as it reads."""

USUAL_ACCEPTED_ROWS = 1024
"""Of one request, where rows are independent."""

MOST_RESPONSES = 100_000
MOST_STREAM_BYTES = 512 << 20
"""Of one stream. Triton holds all that a slow client has not read yet."""

MOST_IN_FLIGHT = 32
MOST_HELD_BYTES = 1 << 30
"""Of the requests that a glue interleaves, and of the tensors that they hand to graphs. Further requests queue."""
