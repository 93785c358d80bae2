"""A run's closed-loop results, for its page."""

import base64
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from egolap.evaluation import published, success
from egolap.evaluation.paired import Difference
from egolap.report import charts
from egolap.report.charts import Chart
from egolap.runs.sim_results import SimResult

SHOWN = 4  # evaluations of each kind, the latest first
MAX_VIDEO_BYTES = 2 << 20


def start_of(result: SimResult, results: Sequence[SimResult]) -> SimResult | None:
    """Find the start's result on the same layouts with the same settings. The start itself has none."""
    if result.step == 0:
        return None
    return next((each for each in results if each.step == 0 and _are_comparable(each, result)), None)


def leading(results: Sequence[SimResult], step: int) -> SimResult | None:
    """Choose the result that says most about `step`: by the expert, beside the start, from `eval`, and the largest."""

    def merit(result: SimResult) -> tuple[bool, bool, bool, int]:
        by_expert, is_paired = result.settings["control"] == "expert", start_of(result, results) is not None
        return by_expert, is_paired, result.purpose == "eval", len(result.episodes)

    return max((each for each in results if each.step == step), key=merit, default=None)


def difference(row: Mapping[str, Any]) -> Difference:
    """The paired difference in a row of `success.summarise`, with its verdict."""
    low, high = row["difference_interval"]
    return Difference(
        difference=row["difference"],
        interval=(low, high),
        verdict="better" if low > 0 else "worse" if high < 0 else "within noise",
    )


def during_run(results: Sequence[SimResult]) -> list[SimResult]:
    """The results by which a run chose its best checkpoint, as far as they were measured with the latest settings."""
    during = [each for each in results if each.purpose == "selection"]
    return [each for each in during if _are_comparable(each, during[-1])]


def video_url(file: epath.Path) -> str:
    """A video as a data URL, or nothing if it is gone or too large for a page."""
    with contextlib.suppress(FileNotFoundError):
        if file.stat().length <= MAX_VIDEO_BYTES:
            return f"data:video/webm;base64,{base64.b64encode(file.read_bytes()).decode()}"
    return ""


def curve(results: Sequence[SimResult]) -> Chart:
    """Chart success during the run."""
    rows = [{"step": each.step, "success": each.success} for each in during_run(results)]
    note = "On layouts kept for choosing."
    return charts.curves("Success in simulation", note, rows, {"success": "success"}, tickformat=".0%")


def evaluations(results: Sequence[SimResult], served: int | None) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Give tables and videos of `eval --sim`: of the `served` step beside the start, and of all that is left."""
    latest_first = [each for each in reversed(results) if each.purpose == "eval"]
    pairs = [(start, each) for each in latest_first if each.step == served and (start := start_of(each, results))]
    paired = {each.folder for pair in pairs for each in pair}
    single = [each for each in latest_first if each.folder not in paired]
    return [_before_and_after(*pair) for pair in pairs[:SHOWN]], [_evaluation(each) for each in single[:SHOWN]]


def _are_comparable(first: SimResult, second: SimResult) -> bool:
    def layouts(result: SimResult) -> list[tuple[str, int]]:
        return [(episode["task"], episode["seed"]) for episode in result.episodes]

    return first.settings == second.settings and first.purpose == second.purpose and layouts(first) == layouts(second)


def _evaluation(result: SimResult) -> dict[str, Any]:
    return {
        "step": result.step,
        "control": result.settings["control"],
        "rows": _rows(result.episodes),
        "videos": list(_videos(result).values()),
    }


def _before_and_after(start: SimResult, result: SimResult) -> dict[str, Any]:
    before, after = _videos(start), _videos(result)
    return {
        "step": result.step,
        "control": result.settings["control"],
        "rows": [row | {"change": difference(row)} for row in _rows(result.episodes, start.episodes)],
        "videos": [(before[task], after[task]) for task in after if task in before],
    }


def _rows(episodes: success.Episodes, baseline: success.Episodes | None = None) -> list[dict[str, Any]]:
    return success.summarise(episodes, baseline) + published.summarise(episodes, baseline)


def _videos(result: SimResult) -> dict[str, dict[str, Any]]:
    """Each task's recorded episode, with its video as a data URL."""
    videos = {}
    for episode in result.episodes:
        if episode["video"] and (url := video_url(result.folder / episode["video"].rpartition("/")[2])):
            videos[episode["task"]] = episode | {"url": url}
    return videos
