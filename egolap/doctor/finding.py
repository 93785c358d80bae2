"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """What a check saw. A failure comes with its cure."""

    status: Literal["ok", "failed", "skipped"]
    detail: str
    cure: str = ""


def judge(passed: bool, detail: str, cure: str) -> Finding:
    """Makes the finding of a check that ran to its end."""
    return Finding("ok", detail) if passed else Finding("failed", detail, cure)
