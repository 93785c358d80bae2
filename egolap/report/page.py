"""Writing a page: one file, which loads nothing and shows users' text only as text."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import plotly.offline

from egolap import files
from egolap.errors import UserError
from egolap.report.charts import COLOURS, Chart

GENERATOR = b'<meta name="generator" content="egolap">'


def check_target(out: files.PathLike) -> None:
    """Refuse, before the work, a place that cannot be written or holds anything but an earlier page."""
    target = files.path(out)
    if not files.is_writable(target):
        raise UserError(f"cannot write {out}; choose another --out")
    if not target.exists():
        return
    if not target.is_dir():
        with target.open("rb") as stream:
            head = stream.read(500)
        if GENERATOR in head or not head:
            return
    raise UserError(f"{out} exists and is not an egolap page; choose another --out")


def write_page(template: str, out: files.PathLike, sections: Mapping[str, Sequence[Chart]], **values: Any) -> None:
    """Render a template with `values`, and with those charts of `sections` that have data."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    shown = {name: kept for name, charts in sections.items() if (kept := [chart for chart in charts if chart.data])}
    charts = [dataclasses.asdict(chart) for section in shown.values() for chart in section]
    text = templates.get_template(template).render(
        sections=shown, charts=charts, colours=COLOURS, plotly=plotly.offline.get_plotlyjs(), **values
    )
    target = files.path(out)
    target.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(target, text.encode())
