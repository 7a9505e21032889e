"""A period's demand, and the bounds on good orders that follow from it."""

from bisect import bisect_left
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from numpy.typing import ArrayLike

from lpadp.formats.schema import Fields
from lpadp.runtime.arrays import FloatArray

MAX_UNITS = 2_000_000
"""The most stock that a model may plan for. Its tables have an entry for each level."""


class Demand(Fields):
    """Independent from period to period, on 0, 1, 2, …"""

    distribution: Literal["poisson", "geometric"]
    mean: Annotated[float, pydantic.Field(ge=1e-3, le=10_000)]

    @pydantic.field_validator("distribution", mode="before")
    @classmethod
    def _in_any_case(cls, name: Any) -> Any:
        return name.strip().casefold() if isinstance(name, str) else name

    def split(self, units: ArrayLike, periods: ArrayLike = 1) -> FloatArray:
        """P(D ≤ units) and P(D > units), for the demand D of so many periods."""
        from scipy import special

        above, count = np.asarray(units, np.float64) + 1, np.asarray(periods, np.float64)
        if self.distribution == "poisson":
            total = count * self.mean
            return np.array([special.gammaincc(above, total), special.gammainc(above, total)])
        stop = 1 / (1 + self.mean)
        return np.array([special.betainc(count, above, stop), special.betaincc(count, above, stop)])

    def level(self, risk: float, periods: int = 1) -> int:
        """The least stock that the demand of so many periods exceeds with at most this chance."""
        return bisect_left(
            range(MAX_UNITS + 1), True, key=lambda units: self.split(units, periods)[1] <= risk
        )

    def worth_holding(self, patience: float, lead_time: int) -> int:
        """The least position behind which one more unit waits `patience` periods, on average.

        The unit is of no use until demand has passed the position ahead of it. So if holding it
        for `patience` periods costs as much as a lost sale, it never pays, whatever the limit
        on orders.
        """
        # Cutting the sum short only loosens the bound.
        count = int(min(4 * patience + 50 / self.mean + 50, 100_000))
        periods = lead_time + 1 + np.arange(count)
        return bisect_left(
            range(MAX_UNITS + 1),
            True,
            key=lambda units: self.split(units, periods)[0].sum() >= patience,
        )
