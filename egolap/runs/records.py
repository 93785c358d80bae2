"""A run's Parquet files, such as the rollouts of each step."""

from collections.abc import Container, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from egolap import files
from egolap.errors import UserError
from egolap.runs.folder import RunFolder


def write_table(file: epath.Path, table: pa.Table) -> None:
    """Write a Parquet file, whole or not at all."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    file.parent.mkdir(exist_ok=True)
    files.write_atomic(file, sink.getvalue().to_pybytes())


def step_file(run: RunFolder, step: int) -> epath.Path:
    """Where a step's rollouts are."""
    return run.rollouts / f"step-{step:06d}.parquet"


def read_step(file: epath.Path, columns: Sequence[str] | None = None) -> pa.Table:
    """Read a Parquet file."""
    try:
        source = str(file) if files.is_local(file) else pa.py_buffer(file.read_bytes())
        with pq.ParquetFile(source) as reader:
            return reader.read(columns, use_threads=False)
    except (OSError, pa.ArrowException):
        raise UserError(f"{file} is missing or damaged; restore or remove it") from None


def read_rollouts(
    location: files.PathLike, steps: Container[int] | None = None, columns: Sequence[str] | None = None
) -> pa.Table:
    """A run's scored completions, in memory: all of them, or those of some steps."""
    run = RunFolder(location)
    found = [row["step"] for row in run.rows() if steps is None or row["step"] in steps]
    if not found or not run.rollouts.exists():
        raise UserError(f"{location} has no rollouts" + ("" if steps is None else " at those steps"))
    return pa.concat_tables(read_step(step_file(run, step), columns) for step in found)
