"""`egolap score`: groups as JSON lines."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import pydantic

from egolap.config.grpo import RewardConfig
from egolap.errors import UserError
from egolap.language import grammar
from egolap.rewards.equations import TERMS
from egolap.rewards.scoring import Scorer, TextGroup
from egolap.rollouts import Target


class ScoreRow(pydantic.BaseModel, extra="allow"):
    """One row of the input: a target, its completions, and how open each gripper is now."""

    target: str
    completions: Annotated[list[str], pydantic.Field(min_length=1)]
    gripper: list[Annotated[float, pydantic.Field(ge=0, le=1)] | None] | None = None


def score_lines(lines: Iterable[str], source: str, config: RewardConfig) -> Iterator[dict[str, Any]]:
    """Scores each row, and yields it with `valid`, `reasons`, `costs`, `rewards` and `advantages` filled in."""
    scorer = Scorer(config)
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            yield _score(scorer, ScoreRow.model_validate_json(text))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = [f"{source}, line {number}", ".".join(map(str, first["loc"])), first["msg"]]
            raise UserError(": ".join(filter(None, where))) from None
        except UserError as error:
            raise UserError(f"{source}, line {number}: {error}") from None


def _score(scorer: Scorer, line: ScoreRow) -> dict[str, Any]:
    arms = grammar.count_arms(line.target)
    if line.gripper is not None and len(line.gripper) != arms:
        raise UserError(f"gripper needs one entry for each of the target's {arms} arm(s)")
    openings = line.gripper or [None] * arms
    grippers = [None if opening is None else opening >= 0.5 for opening in openings]
    target = Target(action=line.target, grippers=grippers)
    (scores,) = scorer.score([TextGroup(target=target, texts=line.completions, actions=line.completions)])
    costs = [dict(zip(TERMS, terms, strict=True)) for terms in scores.terms.sum(1).tolist()]
    return line.model_dump(exclude_unset=True) | {
        "valid": scores.valid.tolist(),
        "reasons": scores.invalid,
        "costs": [cost if valid else None for cost, valid in zip(costs, scores.valid, strict=True)],
        "rewards": scores.rewards.tolist(),
        "advantages": scores.advantages.tolist(),
    }
