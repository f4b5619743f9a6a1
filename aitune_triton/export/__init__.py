"""Turns a module's call into a traced program, and that into the files that backends compile."""
