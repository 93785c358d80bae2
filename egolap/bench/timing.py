"""What the benchmarks share."""

import contextlib
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from egolap.config import loading
from egolap.config.base import Settings


def options[Options: Settings](schema: type[Options], overrides: Iterable[str], **defaults: Any) -> Options:
    """Parses a benchmark's `key=value` overrides, on top of `defaults`."""
    return schema.parse(loading.override(defaults, overrides), "bench")


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Yields a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="egolap-bench-") as folder:
        yield Path(folder)


def seconds(work: Callable[[], Any], repeats: int, warm_up: int = 1) -> float:
    """Returns the median duration of `repeats` calls of `work`, after `warm_up` untimed ones."""
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def peak_mib(who: int = resource.RUSAGE_SELF) -> int:
    """Returns the peak resident memory of this process, or of its children."""
    return resource.getrusage(who).ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def peak_device_gib() -> float:
    """Returns the most memory that arrays have taken on the first device. On a CPU it is the whole process's."""
    import jax

    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", peak_mib() << 20) / 2**30


def heap_mib() -> int:
    """Returns the resident memory without mapped files, whose pages the system takes back when it needs them."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) >> 20


def matmul_gflops(precision: str) -> float:
    """Measures the device's GFLOP/s on one large square matmul."""
    import jax

    from egolap.model.matmul import matmul

    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), precision)
    product = jax.jit(matmul)
    return 2 * size**3 / seconds(lambda: product(x, x).block_until_ready(), 9) / 1e9


def device() -> str:
    """Names the device and the version of JAX."""
    import jax

    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
