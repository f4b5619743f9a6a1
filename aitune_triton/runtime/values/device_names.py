"""Reads a device's name, without importing torch."""


def gpu_index(device: str) -> int | None:
    """Returns the number of a device's GPU, or None for the CPU. Plain `cuda` is the first GPU."""
    return None if device == "cpu" else int(device.partition(":")[2] or 0)
