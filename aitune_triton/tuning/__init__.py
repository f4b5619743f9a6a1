"""Works out which graphs a module needs, proves them, and races the candidates."""
