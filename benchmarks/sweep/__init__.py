"""`make sweep`: many published architectures, tiny and with random weights, through the real command."""
