"""Results, for people or as JSON."""

import json
from typing import Any


def show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    width = max(map(len, result))
    for key, value in result.items():
        if isinstance(value, str) and "\n" in value:  # a file, to be copied as it stands
            print(f"\n{key}:\n\n{value}")
            continue
        for line in value if isinstance(value, list) else [value]:
            print(f"{key:<{width}}  {_text(line)}")


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items())
    if isinstance(value, float):
        return format(value, ".4g" if abs(value) < 1e4 else ".0f")
    return "-" if value is None else str(value)


def show_evaluation(result: dict[str, Any], as_json: bool) -> None:
    """Print held-out figures, each beside standing still and the run's start."""
    if as_json:
        return show(result, as_json)
    start, lines = result.get("start", {}), {}
    for key, value in result.items():
        if key == "start" or key.startswith("still_"):
            continue
        parts = [f"{_text(value):<8}"]
        if f"still_{key}" in result:
            parts.append(f"standing still {_text(result[f'still_{key}']):<8}")
        if key in start:
            parts.append(f"start {_with_difference(start[key])}")
        lines[key] = " ".join(parts).rstrip()
    return show(lines, as_json)


def _with_difference(found: dict[str, Any]) -> str:
    if "verdict" not in found:
        return f"{found['mean']:.4g}"
    low, high = found["interval"]
    return f"{found['mean']:.4g} ({found['difference']:+.3g}; {low:+.3g} to {high:+.3g}: {found['verdict']})"


def show_comparison(result: dict[str, Any], as_json: bool) -> None:
    shown = ("success", "sampled_cost", "greedy_cost", "flow_loss", "robot_to_human_r1", "human_to_robot_r1")
    lines = {}
    for arm in result["arms"]:
        steps = ", ".join(map(str, dict.fromkeys(arm["steps"])))
        lines[arm["name"]] = [
            f"at step {steps}",
            *(f"{key} {_with_difference(arm[key])}" for key in shown if key in arm),
        ]
    show(result if as_json else lines | {"note": result["caveats"], "page": result["page"]}, as_json)


def show_success(result: dict[str, Any], as_json: bool) -> None:
    def cell(row: dict[str, Any], key: str, sign: str = "") -> str:
        low, high = (format(100 * end, f"{sign}.1f") for end in row[f"{key}_interval"])
        return f"{key} {format(row[key], f'{sign}.1%'):>6} ({low} to {high})"

    def line(row: dict[str, Any]) -> str:
        compared = [f"baseline {row['baseline']:>6.1%}", cell(row, "difference", "+")] if "baseline" in row else []
        return "  ".join(f"{each:<31}" for each in [cell(row, "success"), cell(row, "progress"), *compared]).rstrip()

    lines = {row["task"]: line(row) for row in result["tasks"]} | {"all": line(result)}
    show(
        result if as_json else lines | {key: result[key] for key in ("episodes", "control", "step", "videos")}, as_json
    )
