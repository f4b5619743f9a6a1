import psutil


def server_megabytes(server_id: int, model_prefix: str = "") -> float:
    """The proportional set size of a server's processes, or of those of some models: shared pages count once."""
    processes = psutil.Process(server_id).children(recursive=True)
    chosen = [p for p in processes if not model_prefix or any(a.startswith(model_prefix) for a in p.cmdline())]
    return sum(process.memory_full_info().pss for process in chosen) / 1e6
