"""Charts, as the data and layout that Plotly draws."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from egolap.report import rollouts
from egolap.report.findings import ends
from egolap.report.rollouts import Span
from egolap.runs.folder import Row

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f7f7f")  # Okabe and Ito's palette
INVALID, FAINT = "#d55e00", "#c9ced6"
MAX_POINTS = 120
MAX_BARS = 12
CAPPED = "Mean over valid completions, each capped at 1001."


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    data: list[dict[str, Any]]
    layout: dict[str, Any] = field(default_factory=dict)
    wide: bool = False
    by_step: list[list[float]] = field(default_factory=list)  # what a slider puts in the last trace


def label(text: str, length: int = 60) -> str:
    """Plotly reads some HTML in labels."""
    return html.escape(text if len(text) <= length else text[: length - 1] + "…", quote=False)


def axes(x: str = "step", **y: Any) -> dict[str, Any]:
    return {"xaxis": {"title": {"text": x}}, "yaxis": y}


def line(name: str, x: Sequence[float], y: Sequence[float], **style: Any) -> dict[str, Any]:
    """Where there are more points than a chart can show, neighbours give their median."""
    parts = np.array_split(np.array([x, y], float), max(1, min(len(x), MAX_POINTS)), axis=1)
    xs, ys = np.array([np.median(part, axis=1) for part in parts]).T.tolist() if len(x) else ([], [])
    return {"name": label(name, 120), "x": xs, "y": ys, "mode": "lines" if len(x) > 20 else "lines+markers"} | style


def curves(
    title: str, note: str, rows: Sequence[Row], series: Mapping[str, str], stacked: bool = False, **y: Any
) -> Chart:
    """`series` maps a metric to its name in the legend."""
    data = []
    for key, name in series.items():
        if known := [row for row in rows if row.get(key) is not None]:
            style = {"stackgroup": "all", "mode": "lines", "line": {"width": 0.5}} if stacked else {}
            data.append(line(name, [row["step"] for row in known], [row[key] for row in known], **style))
    return Chart(title, note, data, axes(**{"rangemode": "tozero"} | y))


def reward_bands(spans: Sequence[Span]) -> Chart:
    known = [span for span in spans if span.quantiles]
    steps, values = [span.last for span in known], np.array([span.quantiles for span in known]).reshape(-1, 5).T
    hidden = {"mode": "lines", "line": {"width": 0}}
    data = []
    for name, low, high, opacity in (("5–95%", 0, 4, 0.15), ("25–75%", 1, 3, 0.3)):
        data.append(line(name, steps, values[low], showlegend=False, **hidden))
        data.append(line(name, steps, values[high], fill="tonexty", fillcolor=f"rgba(0,114,178,{opacity})", **hidden))
    data.append(line("median", steps, values[2], line={"color": COLOURS[0]}))
    invalid = [span.reasons.total() / span.count for span in spans]
    data.append(line("invalid", [span.last for span in spans], invalid, yaxis="y2", line={"color": INVALID}))
    layout = axes(title={"text": "reward"}, domain=[0.3, 1])
    layout["xaxis"]["anchor"] = "y2"
    layout["yaxis2"] = {"title": {"text": "invalid"}, "domain": [0, 0.22], "tickformat": ".1~%", "rangemode": "tozero"}
    return Chart(
        "Reward over time",
        "Valid completions, with the invalid share apart. Zero is a perfect match.",
        data,
        layout,
        True,
    )


def reward_histogram(spans: Sequence[Span]) -> Chart:
    names = [*(f"<{edge:g}" for edge in rollouts.COST_EDGES[1:-1]), "more", "invalid"]
    counts = np.concatenate([span.histograms for span in spans])
    shares = (counts / counts.sum(1, keepdims=True)).round(4)
    start = {"name": "first step", "x": names, "y": shares[0].tolist(), "type": "bar", "marker": {"color": FAINT}}
    colours = [COLOURS[0]] * (len(names) - 1) + [INVALID]
    chosen = start | {"name": "chosen step", "y": shares[-1].tolist(), "marker": {"color": colours}}
    layout = axes("cost", tickformat=".0%", range=[0, 1.05 * shares.max()])
    note = "Share of one step's completions."
    return Chart("Cost distribution", note, [start, chosen], layout, wide=True, by_step=shares.tolist())


def cost_by_arm(spans: Sequence[Span]) -> Chart:
    known = [span for span in spans if len(span.arms) == 2]
    steps = [span.last for span in known]
    data = [line(name, steps, [span.arms[arm] for span in known]) for arm, name in enumerate(("left", "right"))]
    return Chart("Cost by arm", CAPPED, data if known else [], axes(rangemode="tozero"))


def cost_by(title: str, spans: Sequence[Span], column: str) -> Chart:
    early, late = (rollouts.mean_costs(part, column) for part in ends(spans))
    names = list(late)[:MAX_BARS][::-1]
    data = [
        {"name": when, "type": "bar", "orientation": "h", "marker": {"color": colour}}
        | {"y": list(range(len(names))), "x": [costs[name][0] if name in costs else None for name in names]}
        for when, costs, colour in (("last fifth", late, COLOURS[0]), ("first fifth", early, FAINT))
    ]
    layout = axes(
        "cost", tickvals=list(range(len(names))), ticktext=[label(name, 32) for name in names], showgrid=False
    )
    layout["yaxis"] |= {
        "range": [min(-0.5, len(names) / 2 - 2), max(len(names) - 0.5, len(names) / 2 + 1)],
        "ticklabelstandoff": 6,
        "zeroline": False,
    }
    layout["hovermode"] = "closest"
    return Chart(title, f"{CAPPED} At most the {MAX_BARS} commonest.", data if names else [], layout)


def invalid_reasons(spans: Sequence[Span]) -> Chart:
    steps, reasons = [span.last for span in spans], sorted({reason for span in spans for reason in span.reasons})
    style = {"stackgroup": "all", "mode": "lines", "line": {"width": 0.5}}
    data = [line(reason, steps, [span.reasons[reason] / span.count for span in spans], **style) for reason in reasons]
    return Chart("Why completions are invalid", "Share of all completions.", data, axes(tickformat=".1~%"))
