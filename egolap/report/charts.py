"""Charts, as the data and layout that Plotly draws."""

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from egolap.report import rollouts
from egolap.report.findings import ends
from egolap.report.rollouts import Span
from egolap.runs.folder import Row

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f7f7f")  # Okabe and Ito's palette
INVALID, FAINT = "#d55e00", "#c9ced6"
DASHED = {"color": "#7f7f7f", "dash": "dash", "width": 1.5}
DASHES = ("solid", "dot", "dash", "dashdot")
LOG: dict[str, Any] = {"type": "log", "minorloglabels": "complete"}
LEAST_COST = 0.1  # that a log axis shows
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
    """Shorten and escape a label, since Plotly reads some HTML in it."""
    return html.escape(text if len(text) <= length else text[: length - 1] + "…", quote=False)


def axes(x: str = "step", **y: Any) -> dict[str, Any]:
    """A layout with this title on the x axis, and these options on the y axis."""
    return {"xaxis": {"title": {"text": x}}, "yaxis": y}


def condensed(
    x: Sequence[float], y: Sequence[float], most: int, average: Callable[[np.ndarray], Any]
) -> tuple[list[float], list[float]]:
    """Reduce a curve to at most `most` points, each the `average` of some neighbours."""
    parts = np.array_split(np.array([x, y], float), min(len(x), most), axis=1) if len(x) else []
    return [float(average(part[0])) for part in parts], [float(average(part[1])) for part in parts]


def line(name: str, x: Sequence[float], y: Sequence[float], **style: Any) -> dict[str, Any]:
    """A line through the points. Where there are more than a chart can show, neighbours give their median."""
    xs, ys = condensed(x, y, MAX_POINTS, np.median)
    return {"name": label(name, 120), "x": xs, "y": ys, "mode": "lines" if len(x) > 20 else "lines+markers"} | style


def line_style(index: int) -> dict[str, Any]:
    """A style for one of many lines. Once the colours run out, the dashes differ."""
    return {"color": COLOURS[index % len(COLOURS)], "dash": DASHES[index // len(COLOURS) % len(DASHES)], "width": 1.5}


def curves(
    title: str, note: str, rows: Sequence[Row], series: Mapping[str, str], stacked: bool = False, **y: Any
) -> Chart:
    """Chart logged metrics by step. `series` maps each to its name in the legend."""
    data = []
    for key, name in series.items():
        if known := [row for row in rows if row.get(key) is not None]:
            style = {"stackgroup": "all", "mode": "lines", "line": {"width": 0.5}} if stacked else {}
            data.append(line(name, [row["step"] for row in known], [row[key] for row in known], **style))
    return Chart(title, note, data, axes(**{"rangemode": "tozero"} | y))


def standing_still(rows: Sequence[Row], key: str) -> list[dict[str, Any]]:
    """A dashed line, from step 0, at the error `key` of a robot that does not move. Empty if it was not measured."""
    points = {row["step"]: row[f"heldout_still_{key}"] for row in rows if f"heldout_still_{key}" in row}
    if not points:
        return []
    points = {0: points[min(points)]} | points
    return [line("standing still", list(points), list(points.values()), mode="lines", line=DASHED)]


def mark_step(chart: Chart, step: int, text: str) -> None:
    """Add a labelled vertical line to a chart."""
    extent = {"x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
    style = {"line": {"color": COLOURS[2], "width": 1, "dash": "dot"}, "name": text, "showlegend": True}
    chart.layout["shapes"] = [{"type": "line"} | extent | style]


def reward_bands(spans: Sequence[Span]) -> Chart:
    """Chart the quantiles of valid completions' rewards, above the share of invalid ones."""
    known = [span for span in spans if span.quantiles]
    steps = [span.last for span in known]
    values = np.maximum(-np.array([span.quantiles for span in known]).reshape(-1, 5).T, LEAST_COST)
    hidden = {"mode": "lines", "line": {"width": 0}}
    data = []
    for name, low, high, opacity in (("5–95%", 0, 4, 0.15), ("25–75%", 1, 3, 0.3)):
        data.append(line(name, steps, values[low], showlegend=False, **hidden))
        data.append(line(name, steps, values[high], fill="tonexty", fillcolor=f"rgba(0,114,178,{opacity})", **hidden))
    data.append(line("median", steps, values[2], line={"color": COLOURS[0]}))
    invalid = [span.reasons.total() / span.count for span in spans]
    data.append(line("invalid", [span.last for span in spans], invalid, yaxis="y2", line={"color": INVALID}))
    # Costs have a long tail, beside which the median would lie flat on a linear axis. Their negatives are rewards.
    layout = axes(title={"text": "reward"}, domain=[0.3, 1], autorange="reversed", tickprefix="−", dtick=1, **LOG)
    layout["xaxis"]["anchor"] = "y2"
    layout["yaxis2"] = {"title": {"text": "invalid"}, "domain": [0, 0.22], "tickformat": ".1~%", "rangemode": "tozero"}
    note = (
        f"Valid completions, on a log scale, with the invalid share apart. A perfect match is drawn at −{LEAST_COST}."
    )
    return Chart("Reward over time", note, data, layout, wide=True)


def reward_histogram(spans: Sequence[Span]) -> Chart:
    """Chart the costs of the step that a slider chooses, beside the first step's."""
    names = [*(f"<{edge:g}" for edge in rollouts.COST_EDGES[1:-1]), "more", "invalid"]
    counts = np.concatenate([span.histograms for span in spans])
    fractions = (counts / counts.sum(1, keepdims=True)).round(4)
    start = {"name": "first step", "x": names, "y": fractions[0].tolist(), "type": "bar", "marker": {"color": FAINT}}
    colours = [COLOURS[0]] * (len(names) - 1) + [INVALID]
    chosen = start | {"name": "chosen step", "y": fractions[-1].tolist(), "marker": {"color": colours}}
    layout = axes("cost", tickformat=".0%", range=[0, 1.05 * fractions.max()])
    note = "Share of one step's completions."
    return Chart("Cost distribution", note, [start, chosen], layout, wide=True, by_step=fractions.tolist())


def cost_by_arm(spans: Sequence[Span]) -> Chart:
    """Chart the cost of a two-armed robot's left and right arm."""
    known = [span for span in spans if len(span.arms) == 2]
    steps = [span.last for span in known]
    data = [line(name, steps, [span.arms[arm] for span in known]) for arm, name in enumerate(("left", "right"))]
    return Chart("Cost by arm", CAPPED, data if known else [], axes(rangemode="tozero"))


def cost_by(title: str, spans: Sequence[Span], column: str) -> Chart:
    """Chart the early and late mean cost for the commonest values of a rollout column."""
    early, late = (rollouts.mean_costs(part, column) for part in ends(spans))
    names = list(late)[:MAX_BARS][::-1]
    data = []
    for when, costs, colour in (("last fifth", late, COLOURS[0]), ("first fifth", early, FAINT)):
        bars = {"x": [costs[name][0] if name in costs else None for name in names], "y": list(range(len(names)))}
        data.append({"name": when, "type": "bar", "orientation": "h", "marker": {"color": colour}} | bars)
    layout = axes(
        "cost", tickvals=list(range(len(names))), ticktext=[label(name, 32) for name in names], showgrid=False
    )
    layout["yaxis"] |= {
        # At least three bars high, so that a single bar does not fill the chart.
        "range": [min(-0.5, len(names) / 2 - 2), max(len(names) - 0.5, len(names) / 2 + 1)],
        "ticklabelstandoff": 6,
        "zeroline": False,
    }
    layout["hovermode"] = "closest"
    return Chart(title, f"{CAPPED} At most the {MAX_BARS} commonest.", data if names else [], layout)


def invalid_reasons(spans: Sequence[Span]) -> Chart:
    """Chart the share of completions that are invalid, stacked by reason."""
    steps, reasons = [span.last for span in spans], sorted({reason for span in spans for reason in span.reasons})
    style = {"stackgroup": "all", "mode": "lines", "line": {"width": 0.5}}
    data = [line(reason, steps, [span.reasons[reason] / span.count for span in spans], **style) for reason in reasons]
    return Chart("Why completions are invalid", "Share of all completions.", data, axes(tickformat=".1~%"))
