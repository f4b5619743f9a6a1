"""The differences that are no fault, as PyTorch itself leaves the result open."""


def is_left_open(name, case, given, expected, actual):
    return False
