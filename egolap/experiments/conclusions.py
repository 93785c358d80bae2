"""What a comparison shows, in a sentence for each arm."""

from collections.abc import Mapping, Sequence
from typing import Any

from egolap.report.findings import LEVELS, Finding

# An arm is judged by the first of these that it shares with the baseline: the robot's own measures come first.
MEASURES = {
    "success": ("success", ".0%", ""),
    "error_cm": ("error", ".2f", " cm"),
    "joint_error_deg": ("joints' error", ".2f", "°"),
    "greedy_cost": ("greedy cost", ".4g", ""),
    "flow_loss": ("flow loss", ".4g", ""),
}
RELATIONS = {"better": "is better than", "worse": "is worse than", "within noise": "cannot be told apart from"}


def conclusions(arms: Sequence[Mapping[str, Any]]) -> list[Finding]:
    """Judges each arm against the first. Each has its `name`, and a mean and a verdict for each metric."""
    baseline, *others = arms
    if not others:
        return [Finding("note", "The runs differ only by seed, so there is nothing to compare them with.")]
    return [_conclusion(arm, baseline) for arm in others]


def _conclusion(arm: Mapping[str, Any], baseline: Mapping[str, Any]) -> Finding:
    key = next((key for key in MEASURES if "verdict" in arm.get(key, ())), None)
    if key is None:
        return Finding("note", f"“{arm['name']}” and “{baseline['name']}” share no measure that has an interval.")
    (measure, form, unit), verdict = MEASURES[key], arm[key]["verdict"]
    ours, theirs = (format(each[key]["mean"], form) + unit for each in (arm, baseline))
    fact = f"“{arm['name']}” {RELATIONS[verdict]} “{baseline['name']}”: its {measure} is {ours}, against {theirs}."
    return Finding(LEVELS[verdict], fact)
