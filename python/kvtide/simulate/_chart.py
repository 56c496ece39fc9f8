"""Throughput and waits against the load, as a picture."""

import warnings
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from kvtide.replay._chart import STYLE
from kvtide.simulate._report import FIGURES, by_setup
from kvtide.simulate._results import Outcome

# Stock's setups have the warm colours.
_STOCK_COLORS, _KVTIDE_COLORS = ("#d55e00", "#e69f00", "#cc79a7"), ("#0072b2", "#56b4e9", "#009e73")


def save_chart(outcomes: Sequence[Outcome], level_name: str, title: str, path: Path) -> None:
    with rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(10.5, 3.5), layout="constrained")
        panels = figure.subplots(1, len(FIGURES))
        stock_colors, kvtide_colors = cycle(_STOCK_COLORS), cycle(_KVTIDE_COLORS)
        for label, of_setup in by_setup(outcomes).items():
            color = next(kvtide_colors if label.startswith("kvtide") else stock_colors)
            levels = [outcome.level for outcome in of_setup]
            for axes, read in zip(panels, FIGURES.values(), strict=True):
                values = [read(outcome.total) for outcome in of_setup]
                axes.plot(levels, values, "o-", color=color, label=label)
        for axes, name in zip(panels, FIGURES, strict=True):
            axes.set(xlabel=level_name, xticks=levels, ylim=(0, None))
            axes.set_title(name, loc="left")
            axes.grid(color="0.92")
        handles = panels[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle(title)
        is_svg = path.suffix.lower() == ".svg"
        figure.savefig(path, dpi=150, metadata={"Date": None} if is_svg else None)
