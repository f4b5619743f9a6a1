"""A regular package, as a `tests` that some installed library brings would otherwise be imported in its place."""
