"""Results, for people or as JSON."""

import json
from typing import Any

SHOWN_COLUMNS = 40
# What `compare` prints of each arm, in this order. Its page and its JSON have more.
COMPARED = (
    *("success", "error_cm", "chunk_error_cm", "error_deg", "chunk_error_deg", "joint_error_deg"),
    *("gripper_caught", "greedy_cost", "sampled_cost", "flow_loss", "robot_to_human_r1", "human_to_robot_r1"),
)


def show(result: dict[str, Any], as_json: bool) -> None:
    """Print a result as JSON, or with a line for each key and for each item of a list."""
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


def show_presets(result: dict[str, dict[str, str]], as_json: bool) -> None:
    """Print each kind of preset under a heading that says where it is used."""
    if as_json:
        return show(result, as_json)
    headings = {
        "config": "Configs, as in `egolap pretrain NAME`",
        "spec": "Robot specs, as in `egolap data prepare --spec NAME`",
        "mixture": "Mixtures, as in `extends = NAME` in a mixture's file",
    }
    for kind, presets in result.items():
        print(headings[kind], *(f"  {name:<17} {summary}" for name, summary in presets.items()), "", sep="\n")
    return print("`egolap presets NAME` prints one.")


def show_inspection(result: dict[str, Any], as_json: bool) -> None:
    """Print what `inspect` found. A long list of columns is cut, and a draft comes last, to be copied."""
    result = dict(result)
    if not as_json and (more := len(result.get("columns", ())) - SHOWN_COLUMNS) > 0:
        result["columns"] = [*result["columns"][:SHOWN_COLUMNS], f"and {more} more, which --json lists"]
    if "draft" in result:
        result["draft"] = result.pop("draft")
    show(result, as_json)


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
    """Print each arm's figures, with the difference from the first arm and with standing still."""
    if as_json:
        return show(result, as_json)
    lines = {}
    for arm in result["arms"]:
        steps = ", ".join(map(str, dict.fromkeys(arm["steps"])))
        lines[arm["name"]] = [f"at step {steps}"]
        for key in COMPARED:
            if key in arm:
                still = f", standing still {arm[key]['still']:.4g}" if "still" in arm[key] else ""
                lines[arm["name"]].append(f"{key} {_with_difference(arm[key])}{still}")
    return show(
        lines | {"conclusion": result["conclusions"], "note": result["caveats"], "page": result["page"]}, as_json
    )


def show_success(result: dict[str, Any], as_json: bool) -> None:
    """Print success and progress for each task and for all, with the difference from a baseline if there is one."""
    if as_json:
        return show(result, as_json)
    lines = {row["task"]: _success_line(row) for row in result["tasks"]} | {"all": _success_line(result)}
    lines |= {row["task"]: _success_line(row) for row in result["groups"]}
    return show(lines | {key: result[key] for key in ("episodes", "control", "step", "videos")}, as_json)


def _success_line(row: dict[str, Any]) -> str:
    cells = [_percentage(row, "success"), _percentage(row, "progress")]
    if "baseline" in row:
        cells += [f"baseline {row['baseline']:>6.1%}", _percentage(row, "difference", "+")]
    return "  ".join(f"{cell:<31}" for cell in cells).rstrip()


def _percentage(row: dict[str, Any], key: str, sign: str = "") -> str:
    low, high = (format(100 * end, f"{sign}.1f") for end in row[f"{key}_interval"])
    return f"{key} {format(row[key], f'{sign}.1%'):>6} ({low} to {high})"


def show_checks(result: dict[str, Any], as_json: bool) -> None:
    """Print `doctor`'s findings as a Markdown table, and then the cure for each failure."""
    if as_json:
        return show(result, as_json)
    rows = [("Check", "Result", "Detail"), ("---", "---", "---")]
    rows += [(each["check"], each["status"], each["detail"].replace("|", "\\|")) for each in result["checks"]]
    width = max(len(row[0]) for row in rows)
    table = [f"| {check:<{width}} | {status:<7} | {detail} |" for check, status, detail in rows]
    cures = [f"\nTo mend {each['check']}: {each['cure']}" for each in result["checks"] if each["cure"]]
    return print(result["versions"], "", *table, *cures, sep="\n")
