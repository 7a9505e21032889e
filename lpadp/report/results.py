"""Plots of measured results: policies beside the bound, convergence, and errors."""

from typing import TYPE_CHECKING

import numpy as np

from lpadp.mdp.solution import Bound, Solution
from lpadp.report.axes import BLUE, GREEN, GREY, RED, SIZE, axes, label, legend, require_kind
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import Trace
from lpadp.study.compare import Comparison
from lpadp.study.solve import is_refuted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from lpadp.study.validation.validate import Validation

_WIDE_RATIO = 30
"""Figures that differ by more than this factor get a logarithmic scale."""


def policies_size(comparison: Comparison) -> tuple[float, float]:
    return SIZE[0], 1.1 + 0.48 * len(comparison)


def _scale(ax: "Axes", figures: list[float]) -> None:
    if not figures:
        ax.set_xticks([])
    elif 0 < _WIDE_RATIO * min(figures) < max(figures):
        ax.set_xscale("log")
    else:
        # A policy that meets the bound must not be set apart from it by a rounding error.
        low, high = ax.dataLim.intervalx
        margin = max(0.08 * (high - low), 0.002 * max(abs(low), abs(high))) or 1.0
        ax.set_xlim(low - margin, high + margin)
        ax.locator_params(axis="x", nbins=4)
        ax.ticklabel_format(axis="x", useOffset=False)


def plot_policies(
    comparison: Comparison,
    ax: "Axes | None" = None,
    *,
    bound: Solution | Bound | float | None = None,
    payoff: str | None = None,
) -> "Axes":
    """Plot each policy's figure with its 95% interval, best first, beside a proved bound.

    `payoff` is the word on the axis. A solution given as `bound` supplies it.
    """
    require_kind(comparison, Comparison, "the result of compare")
    is_budgeted = isinstance(bound, Solution) and bound.prices is not None
    if isinstance(bound, Solution):
        payoff = payoff or f"{bound.model.payoff} {bound.model.criterion}"
        bound = bound.bound
    limit = bound.value if isinstance(bound, Bound) else bound
    if comparison.model is not None and not is_budgeted:
        limit = None if is_refuted(comparison.model, limit, comparison.values()) else limit
    ax, shown = axes(ax, policies_size(comparison)), []
    for row, (name, estimate) in enumerate(comparison.items()):
        if not estimate.stable or not np.isfinite(estimate.mean):
            place = ax.get_yaxis_transform()
            ax.text(0.98, row, estimate.brief, color=RED, ha="right", va="center", transform=place)
            continue
        colour = BLUE if name == comparison.best else GREY
        reach = estimate.half_width if 0 < estimate.half_width < np.inf else None
        face = colour if estimate.converged else "white"
        ax.errorbar(estimate.mean, row, xerr=reach, fmt="o", color=colour, mfc=face, capsize=4)
        shown.append(estimate.mean)
    if limit is not None and np.isfinite(limit):
        line = ax.axvline(limit, color=GREEN, linestyle="--")
        style = {"loc": "lower left", "bbox_to_anchor": (0, 1), "frameon": False, "borderpad": 0}
        legend(ax, [line], [f"proved bound {limit:.7g}"], **style)
        shown.append(limit)
    _scale(ax, shown)
    names = [
        label(name, 22) + (f"\n{estimate.brief}".replace(" (", "\n(") if estimate.stable else "")
        for name, estimate in comparison.items()
    ]
    ax.set_yticks(range(len(names)), names, fontsize="small")
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel=label(payoff or "cost or reward", 60))
    ax.grid(axis="y", alpha=0.25)
    return ax


def caveat(trace: Trace) -> str:
    """What a reader must not take the trace for."""
    if trace.name.startswith("rough figure"):
        return "These chose the policy, so they may be too good."
    if trace.name == "LP objective":
        return "The objective is not a policy's figure or a bound."
    return ""


def draw_trace(trace: Trace, ax: "Axes") -> None:
    figures = np.array(trace.figures)
    style = "o-" if len(figures) <= 40 else "-"
    ax.plot(trace.seconds, figures, style, color=BLUE, markersize=4)
    if len(sizes := np.abs(figures[figures != 0])):
        least = sizes.min() if trace.is_error else abs(figures[-1]) or sizes.min()
        if sizes.max() > _WIDE_RATIO * least and figures.min() > 0:
            ax.set_yscale("log")
        elif sizes.max() > _WIDE_RATIO * least:
            ax.set_yscale("symlog", linthresh=least)
    ax.set(xlabel="seconds", ylabel=label(trace.name, 40))
    ax.locator_params(axis="x", nbins=5)
    ax.set_title(caveat(trace), fontsize="small", loc="right")


def plot_convergence(solution: Solution, ax: "Axes | None" = None, *, trace: int = 0) -> "Axes":
    """Plot one of the traces in `solution.history` against the time of the solve."""
    require_kind(solution, Solution, "a Solution")
    if not solution.history:
        raise InputError(f"this solve by {solution.method} recorded no rounds")
    if trace not in range(len(solution.history)):
        raise InputError(f"trace must be from 0 to {len(solution.history) - 1}, not {trace!r}")
    draw_trace(solution.history[trace], ax := axes(ax))
    return ax


def plot_errors(validation: "Validation", ax: "Axes | None" = None) -> "Axes":
    """Plot each state's error against its exact value. Dots grow with the policy's visits."""
    from lpadp.study.validation.validate import Validation

    require_kind(validation, Validation, "the result of validate")
    ax, sample = axes(ax), validation.sample
    sizes = 5 + 90 * np.sqrt(np.maximum(sample.visits, 0) / (sample.visits.max() or 1.0))
    dots = {}
    for name, rows, colour, mark in (
        ("best decision", ~sample.is_wrong, BLUE, "o"),
        ("wrong decision", sample.is_wrong, RED, "X"),
    ):
        if rows.any():
            figures = sample.optimal[rows], sample.error[rows], sizes[rows]
            dots[name] = ax.scatter(*figures, colour, marker=mark, alpha=0.6, lw=0, rasterized=True)
    ax.axhline(0, color=GREY, linewidth=0.8)
    style = {"loc": "lower left", "bbox_to_anchor": (0.1, 1), "frameon": False, "ncols": 2}
    legend(ax, list(dots.values()), list(dots), borderpad=0, **style)
    ax.set(xlabel="exact value", ylabel="approximate − exact value")
    ax.locator_params(axis="x", nbins=5)
    return ax
