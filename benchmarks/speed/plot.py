"""Draw the comparison with the peers: `plot.py RESULTS.json PICTURE`. `page.py` runs it where matplotlib is."""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from results import NAMES, NETWORKS, Results, show

PANELS = NETWORKS | {"big": "Big model", "latency": "Latency"}


def draw(results: Results) -> Figure:
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    for place, (workload, title) in enumerate(PANELS.items(), 1):
        axes = figure.add_subplot(2, len(NETWORKS), place)
        keys = {name: key for contender, name in NAMES.items() if (key := f"{workload}/{contender}") in results.runs}
        for name, key in keys.items():
            values, median = results.values(key), results.median(key)
            whiskers = [[median - min(values)], [max(values) - median]]
            colour = "#2563eb" if key.endswith(("fedloom", "serial", "compiled")) else "#b4b9c2"
            bar = axes.barh(name, median, xerr=whiskers, color=colour, error_kw={"linewidth": 1})
            axes.bar_label(bar, [show("round", median)], padding=3)
        axes.set(title=title, xticks=[], xmargin=0.35)
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Time of a round; shorter is better. Whiskers span the runs.", fontsize="medium")
    return figure


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fedloom", "font.size": 9})
    draw(Results.load(Path(sys.argv[1]))).savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
