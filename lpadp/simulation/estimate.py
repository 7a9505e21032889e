"""A policy's figure with its confidence interval."""

import math
from dataclasses import dataclass

from lpadp.runtime.arrays import FloatArray

_NORMAL_QUANTILE = 1.959963984540054
LEAST_SAMPLES = 32
"""An interval from fewer is too rough to be called converged."""
CTRL_C = "Ctrl-C came before any figure"
NO_LIMIT = (
    "the policy never ends, and its total swings with no limit; "
    "use a discount, a horizon or the average criterion"
)


def student_quantile(count: int) -> float:
    """How many standard errors make a 95% half-width, for the mean of `count` samples."""
    z, freedom = _NORMAL_QUANTILE, count - 1
    if freedom < 29:
        from scipy.special import stdtrit

        return float(stdtrit(freedom, 0.975))
    # Fisher's expansion, good to 1e-4 from 30 on, mostly spares a slow import.
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def half_width(samples: FloatArray) -> float:
    """Of the 95% Student interval for the mean of independent samples, 2 or more of them."""
    return student_quantile(len(samples)) * float(samples.std(ddof=1)) / math.sqrt(len(samples))


@dataclass(frozen=True)
class Estimate:
    """A policy's cost or reward from the start state, under the model's criterion."""

    mean: float
    """Infinite for an unstable policy, and NaN when a run was cut short with no usable figure."""
    half_width: float
    """Of the 95% confidence interval, and 0 for an exact figure."""
    stable: bool | None = True
    """None when a run was cut short before it could tell."""
    converged: bool = True
    """Whether the run reached the precision asked for, or found the policy unstable."""
    steps: int = 0
    """How many were simulated, over all replications."""
    interrupted: bool = False
    """Whether Ctrl-C ended the run."""
    reason: str = ""
    """Why there is no figure, or only a doubtful one, and what to try."""

    def __str__(self) -> str:
        return f"{self.brief}: {self.reason}" if self.reason else self.brief

    @property
    def brief(self) -> str:
        """The text without the reason, for a table or a plot."""
        if not self.stable:
            return "unknown (cut short)" if self.stable is None else "unstable"
        if self.half_width == math.inf:
            text = f"{self.mean:z.4g} ± inf"
        elif self.half_width > 0:
            digits = min(max(1 - math.floor(math.log10(self.half_width)), 0), 12)
            text = f"{self.mean:.{digits}f} ± {self.half_width:.{digits}f}"
        else:
            text = f"{self.mean:z.7g}"
        return text if self.converged else f"{text} (not converged)"


def unstable(sign: float, steps: int) -> Estimate:
    return Estimate(math.copysign(math.inf, sign), math.inf, False, True, steps)


def undecided(steps: int, reason: str = "") -> Estimate:
    return Estimate(math.nan, math.inf, None, False, steps, reason=reason)
