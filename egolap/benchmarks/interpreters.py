"""Each benchmark's own Python environment, since its simulator needs other versions than egolap does."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from egolap.benchmarks.benchmark import Benchmark
from egolap.benchmarks.catalogue import BENCHMARKS
from egolap.errors import UserError

ADAPTERS = Path(__file__).with_name("adapters")
INSTALLED = "egolap-requirements.txt"  # written last, so an install that was cut short does not count


def folder(benchmark: Benchmark) -> Path:
    """Where a benchmark is installed: under `EGOLAP_BENCHMARKS`, or else with the user's data."""
    root = os.environ.get("EGOLAP_BENCHMARKS") or platformdirs.user_data_path("egolap") / "benchmarks"
    return Path(root).expanduser().absolute() / benchmark.name


def is_installed(benchmark: Benchmark) -> bool:
    """Whether the versions that the adapter was written for are installed."""
    record = folder(benchmark) / INSTALLED
    return record.exists() and record.read_text(encoding="utf-8").splitlines() == benchmark.requirements


def python(benchmark: Benchmark) -> str:
    """The interpreter in which a benchmark's environments run."""
    if not is_installed(benchmark):
        raise UserError(f"{benchmark.name} is not installed on this machine; run `egolap install {benchmark.name}`")
    return str(folder(benchmark) / "bin/python")


def install(name: str) -> str:
    """Makes a benchmark's environment with uv, which finds or fetches a Python that suits it. Returns that Python."""
    if (benchmark := BENCHMARKS.get(name)) is None:
        raise UserError(f"no benchmark '{name}'; choose from {', '.join(BENCHMARKS)}")
    if not find_spec("uv"):
        raise UserError("install needs the uv package; install the `benchmarks` extra")
    home = folder(benchmark)
    _uv("venv", "--allow-existing", "--no-project", "--python", benchmark.pythons, str(home))
    excluded = home / "egolap-excluded.txt"
    excluded.write_text("\n".join(benchmark.excluded), encoding="utf-8")
    _uv(
        "pip",
        "install",
        "--compile-bytecode",
        "--python",
        str(home),
        "--excludes",
        str(excluded),
        *benchmark.requirements,
    )
    (home / INSTALLED).write_text("\n".join(benchmark.requirements), encoding="utf-8")
    return python(benchmark)


def _uv(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=False).returncode:
        raise UserError(f"`uv {' '.join(arguments)}` failed, for the reason above")
