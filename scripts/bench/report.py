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

    @property
    def target(self) -> float:
        target = self.measure.target
        return target[self.workload] if isinstance(target, dict) else target


HEADER = "| Measure | Workload | Allocator | Figures | Ratio | Target |\n|---|---|---|---|---|---|"


def row(result: Result) -> str:
    measure = result.measure
    figures = " / ".join(f"{x:,.1f}" if x < 1000 else f"{x:,.0f}" for x in (result.ours, result.reference))
    verdict = "met" if result.ratio <= result.target else "missed"
    cells = [measure.title, result.workload, result.allocator, f"{figures} {measure.unit}", f"{result.ratio:.3g}"]
    return f"| {' | '.join(cells)} | {result.target:.3g}, {verdict} |"


def plot(results: Sequence[Result], path: str) -> None:
    """One bar for each timed ratio, under the allocator of its headline, with a tick at its target."""
    import matplotlib

    matplotlib.use("agg")
    matplotlib.rcParams["svg.fonttype"] = "none"
    from matplotlib import pyplot

    timed = [
        result for result in results if result.measure.unit == "ms" and result.allocator == result.measure.allocators[0]
    ]
    figure, axes = pyplot.subplots(figsize=(9, 0.3 * len(timed) + 1.2), layout="constrained")
    labels = [f"{result.measure.title}, {result.workload}" for result in timed]
    axes.barh(labels, [result.ratio for result in timed], color="#9ecae1")
    for bar, result in enumerate(timed):
        axes.text(0.011, bar, f"{result.ratio:.3g}", va="center")
    axes.scatter([result.target for result in timed], labels, marker="|", s=200, color="black", label="target")
    axes.set(xscale="log", xlim=(0.01, 20), xlabel="Ratio of times; shorter is better")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
