"""One label from an OpenAI-compatible vision endpoint."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

import openai
import pydantic

from egolap.annotation.questions import Question
from egolap.config.base import COMMAS, Settings
from egolap.data.dataset import Sample
from egolap.data.images import data_url
from egolap.errors import JobError, UserError

ATTEMPTS = 3  # for a reply that is not the JSON asked for; the client library retries failures of transport itself
GROWTH = 4  # of the room for a reply, after one that was cut off
QUOTA_PAUSES = 20  # into which `quota_seconds` is divided


class AnnotatorConfig(Settings):
    model: str
    base_url: Annotated[str, pydantic.Field(pattern=r"^https?://")]
    key_variable: str = ""
    """The environment variable that holds the API key. Empty sends no key."""
    concurrency: Annotated[int, pydantic.Field(ge=1, le=256)] = 8
    retries: pydantic.NonNegativeInt = 6
    seconds: pydantic.PositiveFloat = 120
    quota_seconds: pydantic.NonNegativeFloat = 300
    """How long to wait out a rate limit that outlasts the retries."""
    max_tokens: pydantic.PositiveInt = 2048
    """Room for a reply, with the model's thinking. It grows if a reply is cut off."""
    reasoning_effort: str = ""
    """How much the model thinks, such as `low`. Empty leaves that to the endpoint."""
    labels: Annotated[list[Literal["rationale", "grounding"]], pydantic.Field(min_length=1), COMMAS] = ["rationale"]
    """`grounding` is the subtask and the objects' boxes, for the ECoT composite."""
    stride_seconds: pydantic.PositiveFloat = 1.0


class Annotator:
    def __init__(self, config: AnnotatorConfig) -> None:
        # Only a key that was named is sent, so that OPENAI_API_KEY never reaches some other server by default.
        self._key = os.environ.get(config.key_variable, "").strip() if config.key_variable else "none"
        if not self._key:
            raise UserError("the variable that --key-variable names is not set; give a variable's name, not the key")
        self._config, self._room = config, config.max_tokens
        self._refused: set[str] = set()  # parameters that the model does not take
        self._stopped = threading.Event()
        self._client = openai.OpenAI(
            base_url=config.base_url, api_key=self._key, max_retries=config.retries, timeout=config.seconds
        )

    def label(self, question: Question, window: Sample, command: str, history: Sequence[str]) -> tuple[str, str] | None:
        """A text for each of the question's fields, or None if the model gives no usable reply."""
        earlier = " | ".join(history) or "none"
        text = f"Task: {window.instruction}\nEarlier commands, oldest first: {earlier}\nCommand: {command}"
        urls = map(data_url, window.images[: question.cameras])
        content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
        messages = [{"role": "system", "content": question.instructions}, {"role": "user", "content": content}]
        try:
            return self._attempt(question, window, messages)
        except openai.APIError as error:
            reason = str(error).replace(self._key, "[key]") if self._config.key_variable else str(error)
            ours = isinstance(error, openai.APIStatusError) and error.status_code in (400, 401, 403, 404)
            advice = "check --model, --base-url and the key" if ours else "run the same command to resume"
            raise (UserError if ours else JobError)(f"the endpoint failed ({reason[:300]}); {advice}") from None

    def stop(self) -> None:
        """Ends every wait for a rate limit, so that a job that is stopping need not sit it out."""
        self._stopped.set()

    def _attempt(self, question: Question, window: Sample, messages: Any) -> tuple[str, str] | None:
        """Asks again with more room after a reply that was cut off, and more warmly after any other bad one."""
        room, temperature, cut = self._room, 0.0, False
        for _ in range(ATTEMPTS):
            try:
                text, cut = self._ask(question, messages, temperature, room)
            except openai.BadRequestError:
                if cut:  # the model has no more room to give
                    return None
                raise
            try:
                texts = question.reply.model_validate_json(text).texts(window)
            except pydantic.ValidationError:
                if cut:
                    room = min(GROWTH * room, GROWTH ** (ATTEMPTS - 1) * self._config.max_tokens)
                else:
                    temperature += 0.5
                continue
            self._room = max(self._room, room)  # so that later anchors are not paid for twice
            return texts
        return None

    def _ask(self, question: Question, messages: Any, temperature: float, room: int) -> tuple[str, bool]:
        """A reply's text, and whether it was cut off. Waits out a rate limit, and drops a parameter that is refused."""
        deadline = time.monotonic() + (self._config.quota_seconds if self._config.retries else 0)
        schema = {"name": "reply", "strict": True, "schema": question.schema}
        while True:
            options = self._options(temperature, room)
            try:
                completion = self._client.chat.completions.create(
                    model=self._config.model,
                    messages=messages,
                    response_format=cast(Any, {"type": "json_schema", "json_schema": schema}),
                    **options,
                )
                break
            except openai.RateLimitError as error:
                hopeless = error.code == "insufficient_quota" or time.monotonic() >= deadline
                if hopeless or self._stopped.wait(self._config.quota_seconds / QUOTA_PAUSES):
                    raise
            except openai.BadRequestError as error:
                unsupported = error.code in ("unsupported_parameter", "unsupported_value")
                if not unsupported or error.param not in {"max_tokens", "temperature"} & options.keys():
                    raise
                self._refused.add(str(error.param))
        choices = getattr(completion, "choices", None)
        if not choices:
            return "", False
        return getattr(choices[0].message, "content", None) or "", choices[0].finish_reason == "length"

    def _options(self, temperature: float, room: int) -> dict[str, Any]:
        """OpenAI's reasoning models take no temperature, and their limit has a name that not all endpoints know."""
        options: dict[str, Any] = {"max_completion_tokens" if "max_tokens" in self._refused else "max_tokens": room}
        if "temperature" not in self._refused:
            options["temperature"] = temperature
        if self._config.reasoning_effort:
            options["reasoning_effort"] = self._config.reasoning_effort
        return options
