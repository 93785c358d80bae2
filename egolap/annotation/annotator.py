"""Asks an OpenAI-compatible vision endpoint for labels, one at a time."""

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
GROWTH = 4  # of a reply's token limit, after one that was cut off
QUOTA_PAUSES = 20  # into which `quota_seconds` is divided


class AnnotatorConfig(Settings):
    """Which endpoint and model to ask, for which labels, and how patiently."""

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
    """A client of the endpoint, which threads may share. It learns the token limit and parameters that work."""

    def __init__(self, config: AnnotatorConfig) -> None:
        # Only a key that was named is sent, so that OPENAI_API_KEY never reaches some other server by default.
        self._key = os.environ.get(config.key_variable, "").strip() if config.key_variable else "none"
        if not self._key:
            raise UserError("the variable that --key-variable names is not set; give a variable's name, not the key")
        self._config = config
        self._max_tokens = config.max_tokens
        self._refused: set[str] = set()  # parameters that the model does not take
        self._stopped = threading.Event()
        self._client = openai.OpenAI(
            base_url=config.base_url, api_key=self._key, max_retries=config.retries, timeout=config.seconds
        )

    def label(self, question: Question, sample: Sample, command: str, history: Sequence[str]) -> tuple[str, str] | None:
        """Asks about one sample, and returns a text for each of the question's fields, or None if unusable."""
        earlier = " | ".join(history) or "none"
        text = f"Task: {sample.instruction}\nEarlier commands, oldest first: {earlier}\nCommand: {command}"
        content: list[dict[str, Any]] = [
            {"type": "image_url", "image_url": {"url": data_url(jpeg)}} for jpeg in sample.images[: question.cameras]
        ]
        content.append({"type": "text", "text": text})
        messages = [{"role": "system", "content": question.instructions}, {"role": "user", "content": content}]
        try:
            return self._attempt(question, sample, messages)
        except openai.APIError as error:
            reason = str(error).replace(self._key, "[key]") if self._config.key_variable else str(error)
            failure = f"the endpoint failed ({reason[:300]})"
            if isinstance(error, openai.APIStatusError) and error.status_code in (400, 401, 403, 404):
                raise UserError(f"{failure}; check --model, --base-url and the key") from None
            raise JobError(f"{failure}; run the same command to resume") from None

    def stop(self) -> None:
        """Ends every wait for a rate limit, so that a job that is stopping need not sit it out."""
        self._stopped.set()

    def _attempt(self, question: Question, sample: Sample, messages: Any) -> tuple[str, str] | None:
        """Asks until a reply parses: with more tokens after a truncated one, and a higher temperature otherwise."""
        max_tokens = self._max_tokens
        temperature = 0.0
        truncated = False
        for _ in range(ATTEMPTS):
            try:
                text, truncated = self._ask(question, messages, temperature, max_tokens)
            except openai.BadRequestError:
                if truncated:  # the model refuses a higher token limit
                    return None
                raise
            try:
                texts = question.reply.model_validate_json(text).texts(sample)
            except pydantic.ValidationError:
                if truncated:
                    max_tokens = min(GROWTH * max_tokens, GROWTH ** (ATTEMPTS - 1) * self._config.max_tokens)
                else:
                    temperature += 0.5
                continue
            self._max_tokens = max(self._max_tokens, max_tokens)  # so that later anchors are not paid for twice
            return texts
        return None

    def _ask(self, question: Question, messages: Any, temperature: float, max_tokens: int) -> tuple[str, bool]:
        """Sends one request, and returns the reply's text and whether it was truncated.

        It waits out a rate limit, and drops a parameter that the model refuses.
        """
        deadline = time.monotonic() + (self._config.quota_seconds if self._config.retries else 0)
        schema = {"name": "reply", "strict": True, "schema": question.schema}
        while True:
            options = self._options(temperature, max_tokens)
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

    def _options(self, temperature: float, max_tokens: int) -> dict[str, Any]:
        """Builds a request's optional parameters.

        OpenAI's reasoning models take no temperature, and their token limit has a name that not all endpoints know.
        """
        limit_name = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        options: dict[str, Any] = {limit_name: max_tokens}
        if "temperature" not in self._refused:
            options["temperature"] = temperature
        if self._config.reasoning_effort:
            options["reasoning_effort"] = self._config.reasoning_effort
        return options
