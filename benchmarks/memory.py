import psutil


def total_megabytes(parent_id: int) -> float:
    """The proportional set size of all its descendants: shared pages count once."""
    return sum(process.memory_full_info().pss for process in psutil.Process(parent_id).children(recursive=True)) / 1e6


def model_megabytes(server_id: int, name: str) -> float:
    """The resident size of a model's processes. Proportional sizes would favour models that map the same weights."""
    processes = psutil.Process(server_id).children(recursive=True)
    stubs = [process for process in processes if any(word.startswith(name) for word in process.cmdline())]
    maps = [m for stub in stubs for process in (stub, *stub.children()) for m in process.memory_maps()]
    # Its own weights are in memory once, however many sessions map them.
    return sum(m.pss if f"/repo/{name}" in m.path else m.rss for m in maps) / 1e6
