"""What a policy is judged by."""

import numbers
from dataclasses import dataclass
from typing import Any, Literal

from lpadp.runtime.errors import InputError, TooLargeError, suggestion, whole_number
from lpadp.runtime.memory import count_text

MAX_HORIZON = 10_000_000
_KINDS = ("discounted", "average", "total", "finite")


@dataclass(frozen=True)
class Criterion:
    """One of the four criteria. `discount` is 1 where nothing is discounted."""

    kind: Literal["discounted", "average", "total", "finite"]
    """The discounted sum, the mean per step, the sum until the end, or the sum to a horizon."""
    discount: float = 1.0
    """For each step."""
    horizon: int | None = None
    """The number of steps, for the finite kind alone."""

    def __post_init__(self) -> None:
        kind, discount, horizon = self.kind, self.discount, self.horizon
        if kind not in _KINDS:
            raise InputError(f"unknown criterion {kind!r}; {suggestion(str(kind), _KINDS)}")
        if not (isinstance(discount, numbers.Real) and 0 <= discount <= 1):
            raise InputError(f"discount must be between 0 and 1, not {discount!r}")
        object.__setattr__(self, "discount", float(discount))
        if horizon is not None:
            if kind != "finite":
                raise InputError(f"the {kind} criterion takes no horizon")
            if isinstance(horizon, numbers.Real) and horizon > MAX_HORIZON:
                raise TooLargeError(
                    f"a horizon of {count_text(horizon)} steps is over the limit of "
                    f"{MAX_HORIZON:,}; use a discount or the average criterion in its place"
                )
            object.__setattr__(self, "horizon", whole_number("horizon", horizon))
        elif kind == "finite":
            raise InputError("the finite criterion needs a horizon")
        if kind in ("average", "total") and discount < 1:
            raise InputError(f"the {kind} criterion takes no discount, but got {discount}")
        if kind == "discounted" and discount == 1:
            raise InputError("the discounted criterion needs a discount below 1")

    @staticmethod
    def of(
        discount: float | None = None, horizon: int | None = None, criterion: str | None = None
    ) -> "Criterion":
        """The criterion that these keywords state. A discount of 1 alone means total cost."""
        if discount is None and horizon is None and criterion is None:
            raise InputError(
                "no criterion: give a discount, a horizon, or the criterion 'average' or 'total'"
            )
        kind: Any = criterion
        if horizon is not None and criterion in (None, "discounted", "total"):
            kind = "finite"
        elif criterion is None:
            kind = "total" if isinstance(discount, numbers.Real) and discount == 1 else "discounted"
        return Criterion(kind, 1.0 if discount is None else discount, horizon)

    def overridden(
        self,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
    ) -> "Criterion":
        """This criterion after a user's overrides. A discount or a horizon keeps the other."""
        if discount is None and horizon is None and criterion in (None, self.kind):
            return self
        if criterion in (None, "finite"):
            horizon = self.horizon if horizon is None else horizon
        if discount is None and self.discount < 1 and criterion not in ("average", "total"):
            discount = self.discount
        return Criterion.of(discount, horizon, criterion)

    @staticmethod
    def keywords_after(stated: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        """The keywords that a file states, after a user's overrides. Empty if there are none."""
        if isinstance(stated.get("criterion"), str):
            stated = {**stated, "criterion": stated["criterion"].casefold()}
        if stated:
            return Criterion.of(**stated).overridden(**overrides).keywords()
        return {key: value for key, value in overrides.items() if value is not None}

    def keywords(self) -> dict[str, Any]:
        """The arguments of `of` that give this criterion."""
        return {"discount": self.discount, "horizon": self.horizon, "criterion": self.kind}

    def __str__(self) -> str:
        if self.kind == "discounted":
            return f"discounted at {self.discount:.10g}"
        if self.kind == "finite":
            discounted = f", discounted at {self.discount:.10g}" if self.discount < 1 else ""
            return f"over {self.horizon} steps{discounted}"
        return "on average" if self.kind == "average" else "in total"
