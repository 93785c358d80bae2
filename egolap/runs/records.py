"""A run's Parquet files, such as the rollouts of each step."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from egolap import files
from egolap.errors import UserError
from egolap.runs.folder import RunFolder


def write_table(file: epath.Path, table: pa.Table) -> None:
    """Write a Parquet file atomically."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    file.parent.mkdir(exist_ok=True)
    files.write_atomic(file, sink.getvalue().to_pybytes())


def write_columns(file: epath.Path, columns: Mapping[str, np.ndarray]) -> None:
    """Write arrays of one length as a Parquet file."""
    write_table(file, pa.table(dict(columns)))


def read_columns(file: epath.Path) -> dict[str, np.ndarray]:
    """Read a Parquet file as arrays, the inverse of `write_columns`."""
    table = read_step(file)
    return {name: table[name].to_numpy() for name in table.column_names}


def validation_file(run: RunFolder, step: int, observations: int) -> epath.Path:
    """Return the file of per-observation validation metrics, for the weights after `step`."""
    return run.path / "validation" / f"step-{step:06d}-{observations}.parquet"


def step_file(run: RunFolder, step: int) -> epath.Path:
    """Return the file of a step's rollouts."""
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
    """Read a run's scored completions into memory: all of them, or those of some steps."""
    run = RunFolder(location)
    found = [row["step"] for row in run.rows() if steps is None or row["step"] in steps]
    if not found or not run.rollouts.exists():
        raise UserError(f"{location} has no rollouts" + ("" if steps is None else " at those steps"))
    return pa.concat_tables(read_step(step_file(run, step), columns) for step in found)
