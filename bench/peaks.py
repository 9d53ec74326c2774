"""This process's peak memory, by the kernel's high-water mark."""

from pathlib import Path


def status() -> dict[str, int]:
    """The sizes in /proc/self/status, in bytes. The mark is VmHWM."""
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {line[0].rstrip(":"): int(line[1]) * 1024 for line in lines if line[-1] == "kB"}


def reset() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def private() -> int:
    """The mark, less mapped files and shared memory, which snapshots are."""
    sizes = status()
    return sizes["VmHWM"] - sizes["RssShmem"] - sizes["RssFile"]
