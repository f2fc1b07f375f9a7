"""Results as a Markdown table and as a plot."""

from collections.abc import Sequence
from typing import NamedTuple

from bench.measures import Measure


class Result(NamedTuple):
    measure: Measure
    workload: str
    allocator: str
    ours: float
    reference: float

    @property
    def ratio(self) -> float:
        return self.ours / self.reference


HEADER = "| Measure | Workload | Allocator | Figures | Ratio |\n|---|---|---|---|---|"


def row(result: Result) -> str:
    measure = result.measure
    figures = " / ".join(f"{x:.3g}" if x < 100 else f"{x:,.0f}" for x in (result.ours, result.reference))
    cells = [measure.title, result.workload, result.allocator, f"{figures} {measure.unit}", f"{result.ratio:.3g}"]
    return f"| {' | '.join(cells)} |"


def plot(results: Sequence[Result], path: str) -> None:
    """One bar for each timed ratio, under the default allocator, with a line at 1."""
    import matplotlib

    matplotlib.use("agg")
    matplotlib.rcParams["svg.fonttype"] = "none"
    from matplotlib import pyplot

    timed = [result for result in results if result.measure.unit == "ms" and result.allocator == "default"]
    figure, axes = pyplot.subplots(figsize=(9, 0.3 * len(timed) + 1.2), layout="constrained")
    labels = [", ".join(filter(None, [result.measure.title, result.workload])) for result in timed]
    axes.barh(labels, [result.ratio for result in timed], color="#9ecae1")
    for bar, result in enumerate(timed):
        axes.text(0.011, bar, f"{result.ratio:.3g}", va="center")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.01, 20), xlabel="Ratio of times; shorter is better")
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
