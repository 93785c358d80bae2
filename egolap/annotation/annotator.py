"""One label from an OpenAI-compatible vision endpoint."""

import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import openai
import pydantic

from egolap.annotation.questions import Question
from egolap.config.base import COMMAS, Settings
from egolap.data.dataset import Window
from egolap.data.images import data_url
from egolap.errors import JobError, UserError

ATTEMPTS = 3  # for a reply that is not the JSON asked for; the client library retries failures of transport itself


class AnnotatorConfig(Settings):
    model: str
    base_url: Annotated[str, pydantic.Field(pattern=r"^https?://")]
    key_variable: str = ""
    """The environment variable that holds the API key. Empty sends no key."""
    concurrency: Annotated[int, pydantic.Field(ge=1, le=256)] = 8
    retries: pydantic.NonNegativeInt = 6
    seconds: pydantic.PositiveFloat = 120
    max_tokens: pydantic.PositiveInt = 2048
    labels: Annotated[list[Literal["rationale", "grounding"]], pydantic.Field(min_length=1), COMMAS] = ["rationale"]
    """`grounding` is the subtask and the objects' boxes, for the ECoT composite."""
    stride_seconds: pydantic.PositiveFloat = 1.0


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

    def label(self, question: Question, window: Window, command: str, history: Sequence[str]) -> tuple[str, str] | None:
        """A text for each of the question's fields, or None if the model gives no usable reply."""
        earlier = " | ".join(history) or "none"
        text = f"Task: {window.instruction}\nEarlier commands, oldest first: {earlier}\nCommand: {command}"
        urls = map(data_url, window.images[: question.cameras])
        content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
        for attempt in range(ATTEMPTS):
            try:
                return question.reply.model_validate_json(self._ask(question, content, 0.5 * attempt)).texts(window)
            except pydantic.ValidationError:
                continue
        return None

    def _ask(self, question: Question, content: Any, temperature: float) -> str:
        try:
            completion = self._client.chat.completions.create(
                model=self._config.model,
                messages=[{"role": "system", "content": question.instructions}, {"role": "user", "content": content}],
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "reply", "strict": True, "schema": question.schema},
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
