import pytest

import tensorkiln as tk
from tensorkiln.engine.memory import available_host_memory, format_bytes, parse_bytes

GIB = 1 << 30


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ("2GiB", 2 * GIB),
        (" 1.5 gb", 1_500_000_000),
        ("512M", 1 << 29),
        ("100", 100),
        ("1e9", 10**9),
        (15e9, 15 * 10**9),
    ],
)
def test_amounts(given, count):
    assert parse_bytes(given, "workspace") == count


@pytest.mark.parametrize(
    "given", ["", "lots", "-1GB", "0", "1,5GB", "9" * 400, 0, True, float("nan"), float("inf")]
)
def test_amounts_that_mean_nothing(given):
    with pytest.raises(tk.OptionError, match="workspace is"):
        parse_bytes(given, "workspace")


def test_amounts_as_text():
    assert [format_bytes(count) for count in (0, 1536, 3 * GIB)] == ["0 B", "1.5 KiB", "3.0 GiB"]


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8 * GIB),
        (
            {
                "proc/self/cgroup": "0::/pod/job\n",
                "sys/fs/cgroup/pod/job/memory.max": "max\n",
                "sys/fs/cgroup/pod/memory.max": f"{3 * GIB}\n",
                "sys/fs/cgroup/pod/memory.current": f"{2 * GIB}\n",
                "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {GIB}\n",
            },
            2 * GIB,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/unseen\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{GIB}\n",
                "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 0\n",
            },
            3 * GIB,
        ),
        (
            {
                "proc/self/limits": f"Max address space  {2 * GIB}  unlimited",
                "proc/self/status": "VmSize:\t1048576 kB",
            },
            GIB,
        ),
    ],
    ids=["machine", "cgroup 2", "cgroup 1", "ulimit"],
)
def test_the_tightest_limit_counts(tmp_path, files, free):
    for name, text in {
        "proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {8 << 20} kB\n",
        **files,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_host_memory(tmp_path) == free


def test_a_system_that_does_not_tell(tmp_path):
    assert available_host_memory(tmp_path) is None
