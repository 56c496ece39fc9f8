"""Hit rate against pool size, as a picture."""

import warnings
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from kvtide._sizes import cdiv, format_size, format_tokens
from kvtide.replay._sweep import Pool, Sweep

_FORMATS = (".png", ".svg", ".pdf")
_MAX_TICKS = 10
STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    # A file's name is not mathematics, even with two dollar signs in it.
    "text.parse_math": False,
    # These two keep an SVG small, and the same from run to run.
    "svg.fonttype": "none",
    "svg.hashsalt": "kvtide",
}


def require_chart(path: Path) -> None:
    """Raises before a long run the errors that `save_chart` would raise after it."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot takes a file name that ends in {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {str(path.parent)!r} for the chart")
    if find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: run `pip install matplotlib`")


def save_chart(sweep: Sweep, title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    groups = groupby(sweep.pools, lambda pool: (pool.host_tokens, pool.disk_tokens))
    by_tiers = [list(pools) for _, pools in groups]
    with rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        axes = figure.subplots()
        ceiling = sweep.max_hit_rate
        axes.axhline(ceiling, color="0.6", linestyle=":", label="Every repeated prefix")
        for number, pools in enumerate(by_tiers, start=1):
            tiers = f", host {format_tokens(pools[0].host_tokens)}" if sweep.has_host else ""
            tiers += f", disk {format_tokens(pools[0].disk_tokens)}" if sweep.has_disk else ""
            # A smaller tier has paler curves.
            _plot(axes, pools, tiers, alpha=number / len(by_tiers))
        axes.set_xscale("log")
        axes.minorticks_off()
        marked = by_tiers[0][:: cdiv(len(by_tiers[0]), _MAX_TICKS)]
        axes.set_xticks([pool.tokens for pool in marked], [_label(pool) for pool in marked])
        axes.set_ylim(0, 1.08 * ceiling or 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0 if ceiling > 0.2 else None))
        unit = "tokens" if sweep.block_bytes is None else "tokens and memory"
        axes.set(xlabel=f"Pool size, in {unit}", ylabel="Prompt tokens that hit")
        axes.set_title(title, loc="left")
        axes.grid(color="0.92")
        axes.legend(frameon=False)
        is_svg = path.suffix.lower() == ".svg"
        figure.savefig(path, dpi=150, metadata={"Date": None} if is_svg else None)


def _plot(axes: Any, pools: list[Pool], tiers: str, alpha: float) -> None:
    def curve(rates: list[float], line: str, label: str, **style: object) -> None:
        sizes = [pool.tokens for pool in pools]
        axes.plot(sizes, rates, line, label=label + tiers, alpha=alpha, **style)

    if best := [it.optimum_hit_rate for it in pools if it.optimum_hit_rate is not None]:
        curve(best, "^--", "Offline optimum", color="0.4", markersize=4)
    adaptive, lru = [it.adaptive.hit_rate for it in pools], [it.lru.hit_rate for it in pools]
    curve(adaptive, "o-", "Adaptive (kvtide)", color="#0072b2", linewidth=2, zorder=3)
    curve(lru, "s-", "LRU (stock vLLM)", color="#d55e00", markersize=4)


def _label(pool: Pool) -> str:
    memory = "" if pool.bytes is None else f"\n{format_size(pool.bytes)}"
    return format_tokens(pool.tokens) + memory
