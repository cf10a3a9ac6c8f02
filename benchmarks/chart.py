"""Draws the main table of docs/performance.md, so that its figures stand in one place."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.harness import Ratio

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")

_ROW = re.compile(
    r"^\| ([^|]+) \|[^|]+\| ([^|]+): [^|]+\| ([\d.]+)x \(([\d.]+) to ([\d.]+)\) \| ([\d.]+)x, ",
    re.M,
)


def aimed_rows() -> list[tuple[str, Ratio, float]]:
    """The label, ratio and target of each row of the main table that has a target."""
    page = PAGE.read_text(encoding="utf-8")
    section = page.partition("\n## The main table\n")[2].partition("\n## ")[0]
    return [
        (f"{work}\nagainst {baseline}".replace("`", ""), Ratio(*map(float, ratio)), float(target))
        for work, baseline, *ratio, target in _ROW.findall(section)
    ]


def main() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    labels, ratios, targets = zip(*aimed_rows())
    figure, axes = plt.subplots(figsize=(8, 0.36 * len(labels) + 0.8), layout="constrained")
    for line, ((median, low, high), target) in enumerate(zip(ratios, targets)):
        colour = "tab:blue" if median >= target else "tab:red"
        axes.errorbar(median, line, xerr=[[median - low], [high - median]], fmt="o", color=colour)
        axes.text(1.12 * max(high, target), line, f"{median:.2f}x", va="center", color=colour)
    axes.scatter(targets, range(len(targets)), 160, "black", marker="|", label="target")
    axes.axvline(1, color="0.85", zorder=0)
    axes.set_xscale("log")
    axes.margins(x=0.15)
    axes.set_xticks(ticks := [0.1, 0.3, 1, 3, 10], [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set_xlabel("Speed over the baseline's: median and quartiles. Red misses its target.")
    axes.legend(loc="upper right")
    figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    main()
