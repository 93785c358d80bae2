"""Settings of the whole process. They take effect only if made before JAX starts its threads."""

import ctypes
import functools
import multiprocessing
import os
import platform
import signal
import sys
import threading
from pathlib import Path

import platformdirs

DETERMINISTIC = "--xla_gpu_deterministic_ops"
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_GLIBC = platform.libc_ver()[0] == "glibc"
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_JAX_MIN_COMPILE_SECONDS = 1.0  # JAX's default


def environment() -> dict[str, str]:
    """Returns the environment variables for this process and its workers. What the user has set wins."""
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": str(platformdirs.user_cache_path("egolap") / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GCSFS_NO_TELEMETRY": "1",
        "WANDB_ERROR_REPORTING": "false",
        "TOKENIZERS_PARALLELISM": "false",
        # XLA's CPU back end allocates its scratch memory anew for each call. By default glibc hands that back to the
        # kernel each time, and the page faults can take a quarter of the time. Large blocks still go back, since the
        # holes that they would leave cost as much memory again; with huge pages, that is cheap.
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(1 << 26 if _HUGE_PAGES in os.environ.get("GLIBC_TUNABLES", "") else 1 << 28),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    }
    if not os.environ.get("XLA_CLIENT_MEM_FRACTION"):  # JAX refuses to have both names
        defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"  # its own 0.75 is too little for the paper's sizes
    flags = os.environ.get("XLA_FLAGS", "")
    if DETERMINISTIC not in flags:  # atomic adds would break exact resume
        flags = f"{flags} {DETERMINISTIC}=true".lstrip()
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {"XLA_FLAGS": flags}


def tune() -> None:
    """Applies `environment` to this process: the compilation cache, deterministic GPU kernels and the allocators.

    egolap's modules that use JAX call this as they are imported, and further calls change nothing. It may come after
    `import jax`, but XLA reads its flags only once, at the first computation.
    """
    os.environ.update(environment())
    _tune_allocator()
    if "jax" in sys.modules:
        _tune_imported_jax()


@functools.cache  # once, so as not to undo `keep_large_blocks`
def _tune_allocator() -> None:
    """Passes the settings to glibc, which reads its variables only as a process starts."""
    if _GLIBC:
        options = {_ARENA_MAX: "ARENA_MAX", _MMAP_THRESHOLD: "MMAP_THRESHOLD_", _TRIM_THRESHOLD: "TRIM_THRESHOLD_"}
        for option, name in options.items():
            ctypes.CDLL(None).mallopt(option, int(os.environ[f"MALLOC_{name}"]))


@functools.cache  # once, so as not to undo what the user sets later
def _tune_imported_jax() -> None:
    """Passes the settings to JAX, which reads its variables only as it is imported. What the user has set wins."""
    config = sys.modules["jax"].config
    if config.jax_compilation_cache_dir is None:
        config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    if config.jax_persistent_cache_min_compile_time_secs == _JAX_MIN_COMPILE_SECONDS:
        seconds = float(os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"])
        config.update("jax_persistent_cache_min_compile_time_secs", seconds)


def restart_with_huge_pages() -> None:
    """glibc can be asked for them only as a process starts. The user's own tunables win."""
    if _GLIBC and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": _HUGE_PAGES})


def keep_large_blocks() -> None:
    """For calls so short that even fresh huge pages take a tenth of their time."""
    if _GLIBC:
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 29)


def follow_parent() -> None:
    """For a pool's worker: the parent answers Ctrl-C, and its end is the worker's."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def cores() -> int:
    """Counts the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 in hardware: AVX-512 BF16, AMX, or Arm's BF16. Only Linux says."""
    return sys.platform == "linux" and "bf16" in Path("/proc/cpuinfo").read_text()


def release_memory() -> None:
    """Returns freed memory to the system."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
