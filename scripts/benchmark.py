"""Times a training step against its peers, and prints a table of ratios.

Run it on an idle Linux machine with 24 GB of memory and the `benchmark` extra. docs/performance.md has the method.
"""

import json
import os
import subprocess
import sys

from absl import app, flags
from bench import report
from bench.measures import MEASURES
from bench.workloads import WORKLOADS

# Page faults on large temporaries can halve XLA's speed on a CPU. A TPU's allocator has none, so the headline
# figures have glibc keep its memory, for every contender alike.
ALLOCATORS = {
    "retaining": {
        "MALLOC_MMAP_THRESHOLD_": "4000000000",
        "MALLOC_TRIM_THRESHOLD_": "4000000000",
        "MALLOC_ARENA_MAX": "1",
    },
    "default": {},
}
UNDER_BOTH_ALLOCATORS = ("xla", "plain", "host_ids", "device_ids")
ON_THE_CPU = {"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": "1"}

WORKLOAD_NAMES = flags.DEFINE_list("workloads", list(WORKLOADS), "The workloads to run.")
MEASURE_NAMES = flags.DEFINE_list("measures", list(MEASURES), "The measures to take.")
STEPS = flags.DEFINE_integer("steps", 40, "Timed steps for each contender.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", None, "A file to draw the ratios in, such as ratios.svg.")
HERE = flags.DEFINE_bool("in_process", False, "Take the first measure in this process, and print its two figures.")
flags.register_validator("workloads", lambda names: set(names) <= set(WORKLOADS), f"Choose from {list(WORKLOADS)}.")
flags.register_validator("measures", lambda names: set(names) <= set(MEASURES), f"Choose from {list(MEASURES)}.")


def measure_in_child(measure: str, workload: str, allocator: str) -> report.Result | None:
    """The allocator is chosen when a process starts, and only two contenders fit in memory at once."""
    arguments = [f"--measures={measure}", f"--workloads={workload}", f"--steps={STEPS.value}", "--in_process"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    child = subprocess.run(
        [sys.executable, __file__, *arguments],
        env=environment | ON_THE_CPU | ALLOCATORS[allocator],
        capture_output=True,
        text=True,
    )
    if child.returncode:
        print(f"{measure} on {workload} ended with status {child.returncode}:\n{child.stderr[-3000:]}", file=sys.stderr)
        return None
    return report.Result(MEASURES[measure], workload, allocator, *json.loads(child.stdout.splitlines()[-1]))


def main(_: list[str]) -> None:
    if HERE.value:
        print(json.dumps(MEASURES[MEASURE_NAMES.value[0]].run(WORKLOADS[WORKLOAD_NAMES.value[0]], STEPS.value)))
        return
    print(report.HEADER, flush=True)
    results = []
    for measure in MEASURE_NAMES.value:
        for allocator in ALLOCATORS if measure in UNDER_BOTH_ALLOCATORS else ["retaining"]:
            for workload in WORKLOAD_NAMES.value:
                results.append(measure_in_child(measure, workload, allocator))
                if results[-1]:
                    print(report.row(results[-1]), flush=True)
    if not all(results):
        sys.exit(1)
    if PLOT.value:
        report.plot([result for result in results if result], PLOT.value)


if __name__ == "__main__":
    app.run(main)
