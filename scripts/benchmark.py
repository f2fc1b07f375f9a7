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

from torch_tpu_embed._benchmark.workloads import WORKLOADS
from torch_tpu_embed._tpu.machine import processor

# Page faults on large temporaries can halve XLA's speed on a CPU. A TPU's allocator has none, so some measures
# also have glibc keep its memory, for every contender alike. Headlines have the allocator that users get.
ALLOCATORS = {
    "retaining": {
        "MALLOC_MMAP_THRESHOLD_": "4000000000",
        "MALLOC_TRIM_THRESHOLD_": "4000000000",
        "MALLOC_ARENA_MAX": "1",
    },
    "default": {},
}
MAIN_MEASURES = ["xla", "plain", "prepare", "tracing", "rows", "ids", "host_ids", "device_ids", "peak", "drift"]
ON_THE_CPU = {"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "CPU_NUM_DEVICES": "1"}

WORKLOAD_NAMES = flags.DEFINE_list("workloads", list(WORKLOADS), "The workloads to run.")
MEASURE_NAMES = flags.DEFINE_list("measures", MAIN_MEASURES, "The measures to take, or `all`.")
STEPS = flags.DEFINE_integer("steps", 40, "Timed steps for each contender.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", None, "A file to draw the ratios in, such as ratios.svg.")
HERE = flags.DEFINE_bool("in_process", False, "Take the first measure in this process, and print its two figures.")
flags.register_validator("workloads", lambda names: set(names) <= set(WORKLOADS), f"Choose from {list(WORKLOADS)}.")
flags.register_validator(
    "measures", lambda names: set(names) <= {"all", *MEASURES}, f"Choose from {[*MEASURES, 'all']}."
)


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
    workload = workload if MEASURES[measure].has_workload else ""
    return report.Result(MEASURES[measure], workload, allocator, *json.loads(child.stdout.splitlines()[-1]))


def main(_: list[str]) -> None:
    names = list(MEASURES) if "all" in MEASURE_NAMES.value else MEASURE_NAMES.value
    if HERE.value:
        print(json.dumps(MEASURES[names[0]].run(WORKLOADS[WORKLOAD_NAMES.value[0]], STEPS.value)))
        return
    print(f"{processor()}, {os.cpu_count()} cores\n\n{report.HEADER}", flush=True)
    results = []
    for measure in names:
        for allocator in MEASURES[measure].allocators:
            for workload in WORKLOAD_NAMES.value if MEASURES[measure].has_workload else WORKLOAD_NAMES.value[:1]:
                results.append(measure_in_child(measure, workload, allocator))
                if results[-1]:
                    print(report.row(results[-1]), flush=True)
    if not all(results):
        sys.exit(1)
    if PLOT.value:
        report.plot([result for result in results if result], PLOT.value)


if __name__ == "__main__":
    app.run(main)
