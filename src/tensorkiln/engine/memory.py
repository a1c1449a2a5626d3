"""How much memory the host can still give, and amounts of memory as text."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
from collections.abc import Iterator
from pathlib import Path

from tensorkiln.engine.errors import OptionError, OutOfMemoryError

_NOT_WORTH_CHECKING = 16 << 20
_MORE_MEMORY = "Free some memory, raise the container's limit, or use a smaller batch or input size."
_AMOUNT = re.compile(r"(\d+(?:\.\d*)?(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?(b?)")
# For each version of control groups: the folder, the files of limit and use, and the reclaimable parts.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file", "active_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        "total_active_file",
    ),
}


def parse_bytes(amount: object, name: str) -> int:
    """A number of bytes, or text such as "2GiB", "500 MB" and "512M". A bare K, M, G or T counts in 1024s."""
    if isinstance(amount, numbers.Real) and not isinstance(amount, bool) and 1 <= float(amount) < math.inf:
        return int(float(amount))
    if isinstance(amount, str) and (found := _AMOUNT.fullmatch(amount.strip().lower().replace("_", ""))):
        number, prefix, binary, unit = found.groups()
        base = 1000 if unit and not binary else 1024
        if 1 <= (count := float(number) * base ** " kmgt".index(prefix or " ")) < math.inf:
            return int(count)
    raise OptionError(f"{name} is {amount!r}.", "Give a positive amount, such as 2GiB, 500MB or 1048576.")


def format_bytes(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"


def require_host_memory(needed: int, purpose: str) -> None:
    """Refuses ahead of an allocation that the kernel would grant, and later answer by killing the process."""
    if needed > _NOT_WORTH_CHECKING and (free := available_host_memory()) is not None and needed > free:
        raise OutOfMemoryError(
            f"{purpose} needs {format_bytes(needed)} of host memory, and {format_bytes(free)} is available.",
            hint=_MORE_MEMORY,
        )


@contextlib.contextmanager
def out_of_memory_as_error(work: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        free = available_host_memory()
        amount = "" if free is None else f", with {format_bytes(free)} available"
        raise OutOfMemoryError(
            f"{work} ran out of host memory{amount}. {error}".strip(), _MORE_MEMORY
        ) from error


def available_host_memory(root: Path = Path("/")) -> int | None:
    """The least that the machine, the container and `ulimit -v` leave. None where that cannot be read."""
    return min(_headrooms(root), default=None)


def _headrooms(root: Path) -> Iterator[int]:
    unreadable = contextlib.suppress(OSError, ValueError, KeyError)
    with unreadable:
        machine = _counters(root / "proc/meminfo")
        yield (machine["MemAvailable"] + machine.get("SwapFree", 0)) * 1024
    with unreadable:
        if limit := re.search(r"Max address space +(\d+)", (root / "proc/self/limits").read_text()):
            yield max(0, int(limit[1]) - _counters(root / "proc/self/status")["VmSize"] * 1024)
    with unreadable:
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for version in _CGROUPS.keys() & controllers.split(","):
                yield from _group_headrooms(root, Path(group.lstrip("/")), *_CGROUPS[version])


def _group_headrooms(
    root: Path, group: Path, mount: str, limit: str, used: str, *caches: str
) -> Iterator[int]:
    for level in (group, *group.parents):
        folder = root / mount / level
        with contextlib.suppress(OSError, ValueError):  # "max" stands for no limit
            free = int((folder / limit).read_text()) - int((folder / used).read_text())
            counters = _counters(folder / "memory.stat")
            yield max(0, free + sum(counters.get(name, 0) for name in caches))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.M)}
