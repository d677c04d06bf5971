"""Draws docs/speed.svg from the first serving table of docs/benchmarks.md."""

import re
from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    lines = dropwhile(
        lambda line: not line.startswith("| Median latency"), (DOCS / "benchmarks.md").read_text().splitlines()
    )
    header, _, *rows = (line.strip("| ").split(" | ") for line in takewhile(bool, lines))
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "turnout"})
    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for column, colour in enumerate(("#1f7a5c", "#8a93a0", "#d0d4da"), 1):
        found = [re.match(r"([\d,]+) ms", row[column]) for row in rows]
        times = [float(match[1].replace(",", "")) if match else 0 for match in found]
        places = [n + (column - 2) * 0.28 for n in range(len(rows))]
        bars = axes.barh(places, times, 0.26, color=colour, label=header[column].strip("`"))
        axes.bar_label(bars, [f"{time:,.0f}" if time else "refused" for time in times], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_xlabel("Median latency in ms: SmolLM2-135M on 2 CPU cores, one client")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
