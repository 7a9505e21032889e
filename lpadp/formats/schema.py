"""Checking the fields of an instance file, with errors that name the field."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import pydantic

from lpadp.formats.changes import BadKey
from lpadp.runtime.errors import InputError, suggestion

NonNegative = Annotated[float, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
Probability = Annotated[float, pydantic.Field(ge=0, le=1)]

COMMON_KEYS = ("model", "description", "criterion", "discount", "horizon")
_LARGEST = 1e100

Checked = TypeVar("Checked", bound="Fields")


def _entries(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Instance:
    """What a family's entry point is given."""

    fields: Mapping[str, Any]
    """The file's keys, less the common ones."""
    path: Path
    """The instance file. Paths in its fields are relative to its folder."""
    criterion_keywords: Mapping[str, Any]
    """`discount`, `horizon` and `criterion`, after the user's overrides. Empty if none is given."""

    def read(self, table: type[Checked], also: tuple[str, ...] = ()) -> Checked:
        """The file's keys, checked against a family's table. `also` names keys to suggest."""
        return table.read(self.fields, also=(*COMMON_KEYS, *also))


class Fields(pydantic.BaseModel):
    """The base of a family's tables. Bad values raise an InputError."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _refuse_true_as_a_number(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if cls.model_fields[str(info.field_name)].annotation is not bool:
            if isinstance(value, bool):
                raise ValueError("it cannot be true or false")
            if any(isinstance(entry, bool) for entry in _entries(value)):
                raise ValueError("it cannot hold true or false")
        return value

    @pydantic.field_validator("*")
    @classmethod
    def _refuse_what_would_overflow(cls, value: Any) -> Any:
        if any(isinstance(each, float) and abs(each) > _LARGEST for each in _entries(value)):
            raise ValueError(f"no number may pass {_LARGEST:g}")
        return value

    @classmethod
    def read(cls, fields: Mapping[str, Any], where: str = "", also: tuple[str, ...] = ()) -> Self:
        """The checked table. `also` names keys that were taken out, for suggestions."""
        for key in fields:
            if key not in cls.model_fields:
                known = suggestion(str(key), [*cls.model_fields, *also])
                raise BadKey(f"{where}unknown key {key!r}; {known}")
        try:
            return cls.model_validate(dict(fields))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            field = ".".join(str(p + 1 if isinstance(p, int) else p) for p in first["loc"])
            if first["type"] == "missing":
                raise InputError(f"{where}{field} is missing") from None
            problem = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
            raise InputError(f"{where}{field} is {first['input']!r}, but {problem}") from None
