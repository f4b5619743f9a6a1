"""Shows the results of a build: in files and in the terminal."""
