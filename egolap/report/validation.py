"""What a run's validations measured of each observation, and paired differences between its steps."""

import numpy as np
from jaxtyping import Float, Int

from egolap.evaluation import heldout
from egolap.evaluation.paired import Difference, blocks_of, has_interval, paired_difference
from egolap.evaluation.served import Measures
from egolap.runs import records
from egolap.runs.folder import Row, RunFolder


class Validations:
    """Reads a run's validation files. A run may have none, or lack some steps'."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._observations = run, run.info().settings.validation.observations

    def at(self, step: int) -> Measures:
        """The measures of the weights after `step`, or none."""
        file = records.validation_file(self._run, step, self._observations)
        return records.read_columns(file) if file.exists() else {}

    def row(self, step: int) -> Row:
        """The figures of `step`, named as in the log."""
        return {"step": step} | {f"heldout_{key}": value for key, value in heldout.summarise(self.at(step)).items()}

    def between(self, key: str, before: int, after: int) -> Difference | None:
        """How a measure changed from one step to another, if both were measured."""
        ours, theirs = self.at(after), self.at(before)
        if key == "gripper_caught" and "caught_changes" in ours and "caught_changes" in theirs:
            blocks = np.repeat(blocks_of(ours["episode"]), ours["gripper_changes"])
            return _paired(gripper_outcomes(ours), gripper_outcomes(theirs), blocks, higher_is_better=True)
        return _paired(ours[key], theirs[key], blocks_of(ours["episode"])) if key in ours and key in theirs else None

    def against_still(self, key: str, step: int) -> Difference | None:
        """How an error of `step` differs from that of standing still, if it was measured."""
        ours = self.at(step)
        return _paired(ours[key], ours[f"still_{key}"], blocks_of(ours["episode"])) if f"still_{key}" in ours else None


def gripper_outcomes(measures: Measures) -> Float[np.ndarray, " changes"]:
    """For each recorded gripper change, 1 if it was caught and else 0. Their mean is the share that is caught."""
    counts = zip(measures["gripper_changes"], measures["caught_changes"], strict=True)
    return np.concatenate([np.arange(changes) < caught for changes, caught in counts]).astype(float)


def _paired(
    ours: Float[np.ndarray, " N"],
    theirs: Float[np.ndarray, " N"],
    blocks: Int[np.ndarray, " N"],
    higher_is_better: bool = False,
) -> Difference | None:
    if not has_interval(ours, blocks):
        return None
    return paired_difference(ours[None], theirs[None], blocks, True, higher_is_better)
