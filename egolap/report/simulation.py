"""A run's closed-loop results, for its page."""

import base64
from typing import Any

from egolap.evaluation import success
from egolap.report import charts
from egolap.report.charts import Chart
from egolap.runs import trials
from egolap.runs.folder import RunFolder

SHOWN = 4  # evaluations, of the latest steps
MAX_VIDEO_BYTES = 2 << 20


def describe(run: RunFolder) -> tuple[list[Chart], list[dict[str, Any]]]:
    """Success during the run, and a table with videos for each evaluation."""
    found = trials.read_all(run.path)
    rows = [{"step": each.step, "success": each.success} for each in found if each.purpose == "selection"]
    curve = charts.curves(
        "Success in simulation", "On layouts kept for choosing.", rows, {"success": "success"}, tickformat=".0%"
    )
    return [curve], [_evaluation(each) for each in found if each.purpose == "eval"][: -SHOWN - 1 : -1]


def _evaluation(result: trials.SimResult) -> dict[str, Any]:
    videos = []
    for episode in (each for each in result.episodes if each["video"]):
        file = result.folder / episode["video"].rpartition("/")[2]
        if file.exists() and file.stat().length <= MAX_VIDEO_BYTES:
            videos.append(episode | {"url": f"data:video/webm;base64,{base64.b64encode(file.read_bytes()).decode()}"})
    return {
        "step": result.step,
        "control": result.settings["control"],
        "rows": success.summarise(result.episodes),
        "videos": videos,
    }
