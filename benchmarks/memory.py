import psutil


def total_megabytes(parent_id: int) -> float:
    """The proportional set size of all its descendants: shared pages count once."""
    return sum(process.memory_full_info().pss for process in psutil.Process(parent_id).children(recursive=True)) / 1e6


def model_megabytes(server_id: int, name: str) -> float:
    """The resident size of a model's processes. Proportional sizes would favour models that map the same weights."""
    processes = psutil.Process(server_id).children(recursive=True)
    return sum(p.memory_info().rss for p in processes if any(word.startswith(name) for word in p.cmdline())) / 1e6
