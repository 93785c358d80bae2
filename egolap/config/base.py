"""The base of every schema, and validation errors as one line."""

import difflib
import typing
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

import pydantic

from egolap.config.provenance import Provenance
from egolap.errors import UserError

COMMAS = pydantic.BeforeValidator(lambda x: x.split(",") if isinstance(x, str) else x)  # a list, typed as a,b
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]


class Settings(pydantic.BaseModel):
    """An immutable schema that refuses unknown keys."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_default=True,  # so that a default is stored as it is read back: 0.0, and not 0
    )

    @classmethod
    def parse(cls, values: Any, source: str) -> Self:
        """Validates `values`. The first error becomes a one-line `UserError` that names `source` and the key."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                stray = next(iter(flatten({key: first["input"]})), key)
                named = ".".join(part for part in stray.split(".") if not part.isdigit())
                nearest = difflib.get_close_matches(named, list(cls.dotted_keys()), n=1, cutoff=0)
                cure = f"did you mean '{nearest[0]}'?" if nearest else "this takes no settings"
                raise UserError(f"{source}: unknown key '{stray}'; {cure}") from None
            reason = first["msg"].removeprefix("Value error, ")
            given = "" if isinstance(first["input"], dict) else f" (got {first['input']!r})"
            raise UserError(": ".join(filter(None, [source, key, reason])) + given) from None

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        """Yields every key, with those of nested tables as `table.key`."""
        for name, field in cls.model_fields.items():
            kinds = (field.annotation, *typing.get_args(field.annotation))
            tables = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)]
            if tables:
                yield from (f"{name}.{key}" for key in tables[0].dotted_keys())
            else:
                yield name


def flatten(table: dict[str, Any]) -> dict[str, Any]:
    """Turns nested tables into one table of dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


class Command(Settings):
    """Settings that have a table of their own in a file."""

    COMMAND: ClassVar[str]
    _provenance: Provenance = Provenance()

    @property
    def provenance(self) -> Provenance:
        """Where these settings came from."""
        return self._provenance

    def with_provenance(self, provenance: Provenance) -> Self:
        """Returns a copy that remembers where its settings came from."""
        copy = self.model_copy()
        copy._provenance = provenance
        return copy
