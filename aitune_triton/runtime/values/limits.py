"""Limits that lie above real use. Past them, a quick refusal is better than a slow failure."""

MAX_NESTING = 32
"""Levels of dicts, lists and objects in a sample, a result or a module's arguments."""

MAX_TENSORS = 4096
"""Tensors in one of those."""

MAX_REQUEST_BYTES = 512 << 20
MAX_TEXT_BYTES = 4 << 20
"""Of one row of text: a tokeniser would hold up every other request for as long as it reads."""

USUAL_ACCEPTED_ROWS = 1024
"""Of one request, where rows are independent."""

MAX_RESPONSES = 100_000
MAX_STREAM_BYTES = 512 << 20
"""Of one stream. Triton holds all that a slow client has not read yet."""

MAX_IN_FLIGHT = 32
"""Of the requests that take turns. Further ones queue."""

MAX_REQUEST_TEXT_BYTES = 8 << 20
MAX_PADDED_TEXT_BYTES = 64 << 20
"""Of all the texts of a request, and of as many copies of its longest. A tokeniser needs about 45 times as much."""

MAX_SEQUENCES = 1024
MAX_SEQUENCE_BYTES = 64 << 20
MAX_ALL_SEQUENCES_BYTES = 2 << 30
SEQUENCE_IDLE_SECONDS = 60
"""Of the sequences of one instance: their number, the state of one and of all, and how long one may be silent."""

MAX_VIEWED_BYTES = 512 << 20
"""Of the larger tensors that one sequence's views keep alive, such as the cache of the batch that it ran in."""
