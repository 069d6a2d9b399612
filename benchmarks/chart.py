"""Draws docs/performance.svg from what the other benchmarks last recorded."""

import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import RESULTS

CHART = Path(__file__).parent.parent / "docs" / "performance.svg"
COLOURS = {"in process": "#9aa5b1", "same host": "#1f6fb2", "stream": "#e8963a"}


def recorded(name: str) -> dict | list:
    return json.loads((RESULTS / f"{name}.json").read_text())


def draw_speed_ups(axes: Axes) -> None:
    jobs = recorded("images") | recorded("models") | recorded("videos")
    for place, (way, colour) in enumerate(COLOURS.items()):
        bars = {row + 0.27 * (place - 1): found[way] for row, found in enumerate(jobs.values()) if way in found}
        drawn = axes.barh(list(bars), list(bars.values()), 0.27, color=colour, label=way)
        axes.bar_label(drawn, fmt="%.1f×", padding=2, fontsize=7)
    axes.set_yticks(range(len(jobs)), list(jobs))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title("Speed-up over the peer, on one core")
    axes.legend(frameon=False, loc="lower right")


def draw_load(axes: Axes, field: str, title: str) -> None:
    rows = recorded("load")
    for workers, colour in zip(sorted({row["workers"] for row in rows}), COLOURS.values(), strict=False):
        points = {row["clients"]: row[field] for row in rows if row["workers"] == workers}
        axes.plot(
            list(points), list(points.values()), "o-", color=colour, label=f"{workers} worker{'s' * (workers > 1)}"
        )
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(points), list(points))
    axes.set(title=title, xlabel="clients", ylim=(0, None))
    axes.legend(frameon=False)


def main() -> None:
    style = {"svg.fonttype": "none", "svg.hashsalt": "patchwire", "font.size": 9}
    with mpl.rc_context(style | {"axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(10, 5), layout="constrained")
        panels = figure.subplot_mosaic("AB;AC", width_ratios=[3, 2])
        draw_speed_ups(panels["A"])
        draw_load(panels["B"], "per_second", "1080p pictures a second, on two cores")
        draw_load(panels["C"], "p99_ms", "p99 latency, ms")
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
        figure.savefig(RESULTS / "performance.png")


if __name__ == "__main__":
    main()
