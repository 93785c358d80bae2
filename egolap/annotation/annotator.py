"""One rationale from an OpenAI-compatible vision endpoint."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

import openai
import pydantic

from egolap.config.base import Settings
from egolap.data.dataset import Window
from egolap.data.images import data_url
from egolap.errors import JobError, UserError

ATTEMPTS = 3  # for a reply that is not the JSON asked for; the client library retries failures of transport itself
INSTRUCTIONS = """\
You explain single motions of a robot, for training another robot.
The images show the scene NOW, before the commanded motion has begun. The command is what happens in the NEXT second.
Reply with JSON that has two strings:
"seen": only what the images show now: where the gripper is relative to the objects, and any contact.
"rationale": one or two sentences on why the command suits that state: name the gripper-object relation, the contact \
or affordance, and the immediate physical effect that the motion will have.
Never describe a commanded grasp, release or contact as already done. Do not repeat the command's numbers."""


class AnnotatorConfig(Settings):
    model: str
    base_url: Annotated[str, pydantic.Field(pattern=r"^https?://")]
    key_variable: str = ""
    """The environment variable that holds the API key. Empty sends no key."""
    concurrency: Annotated[int, pydantic.Field(ge=1, le=256)] = 8
    retries: pydantic.NonNegativeInt = 6
    seconds: pydantic.PositiveFloat = 120
    max_tokens: pydantic.PositiveInt = 2048
    stride_seconds: pydantic.PositiveFloat = 1.0


class Reply(pydantic.BaseModel, str_strip_whitespace=True):
    seen: str
    rationale: Annotated[str, pydantic.Field(min_length=1)]


SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in Reply.model_fields},
    "required": list(Reply.model_fields),
    "additionalProperties": False,
}


class Annotator:
    def __init__(self, config: AnnotatorConfig) -> None:
        # Only a key that was named is sent, so that OPENAI_API_KEY never reaches some other server by default.
        self._key = os.environ.get(config.key_variable, "").strip() if config.key_variable else "none"
        if not self._key:
            raise UserError("the variable that --key-variable names is not set; give a variable's name, not the key")
        self._config = config
        self._client = openai.OpenAI(
            base_url=config.base_url, api_key=self._key, max_retries=config.retries, timeout=config.seconds
        )

    def explain(self, window: Window, command: str, history: Sequence[str]) -> Reply | None:
        """None if the model gives no usable reply."""
        earlier = " | ".join(history) or "none"
        text = f"Task: {window.instruction}\nEarlier commands, oldest first: {earlier}\nCommand: {command}"
        urls = map(data_url, window.images)
        content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
        for attempt in range(ATTEMPTS):
            try:
                return Reply.model_validate_json(self._ask(content, temperature=0.5 * attempt))
            except pydantic.ValidationError:
                continue
        return None

    def _ask(self, content: Any, temperature: float) -> str:
        try:
            completion = self._client.chat.completions.create(
                model=self._config.model,
                messages=[{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": content}],
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "reply", "strict": True, "schema": SCHEMA},
                },
                temperature=temperature,
                max_tokens=self._config.max_tokens,
            )
        except openai.APIError as error:
            reason = str(error).replace(self._key, "[key]") if self._config.key_variable else str(error)
            ours = isinstance(error, openai.APIStatusError) and error.status_code in (400, 401, 403, 404)
            advice = "check --model, --base-url and the key" if ours else "run the same command to resume"
            raise (UserError if ours else JobError)(f"the endpoint failed ({reason[:300]}); {advice}") from None
        choices = getattr(completion, "choices", None)
        return (choices[0].message.content or "") if choices else ""
