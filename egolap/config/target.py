"""What the trunk learns to say in pre-training."""

from typing import Literal, Self

from pydantic import model_validator

from egolap.config.base import Settings

Actions = Literal["language", "fast", "oat", "none"]


class TargetConfig(Settings):
    actions: Actions = "language"
    """How a chunk is written: in words, as FAST or OAT tokens, or not at all. GRPO needs words."""
    codec: str = ""
    """For `fast` and `oat`: what `egolap codec` wrote, or a released FAST tokenizer's hub name or folder."""
    reasoning: Literal["rationale", "ecot", "ecot+rationale"] = "rationale"
    """What may come before the action. `ecot` is the subtask, the objects' boxes and a trace."""

    @property
    def grounded(self) -> bool:
        return self.reasoning != "rationale"

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if bool(self.codec) != (self.actions in ("fast", "oat")):
            raise ValueError("actions=fast and actions=oat need a codec, made by `egolap codec`; the others take none")
        if self.grounded and self.actions != "language":
            raise ValueError("ecot needs actions=language, since in PaliGemma codes take the place of location tokens")
        return self
