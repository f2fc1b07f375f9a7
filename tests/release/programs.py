"""Writes out the programs of the pinned steps, as torch-xla and `preflight` hand them to the compiler.

    python -m tests.release.programs FOLDER [CASE...]

This writes `FOLDER/CASE.hlo`, and says which programs differ from their digests in `programs.json`. To see how they
differ, run the same command in a checkout of the release, and compare the two folders with `diff -r`:

    git worktree add ../release 5351d5d && cp -r tests/release ../release/tests && cd ../release

`--rewrite` stores the digests of the programs that it writes. Those in `programs.json` come from such a checkout.
Rewrite one only if you have compiled its new program for a TPU, or to mend a wrong result.
"""

import argparse
import gc
import hashlib
import json
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch

from tests.release import steps
from tests.support.devices import Counters, run_child, sync
from torch_tpu_embed._tpu import child, compiler, launch

DIGESTS = Path(__file__).with_name("programs.json")


STEPS = steps.ONE_CHIP | steps.MANY_ROWS | steps.MESH
PREFLIGHTS = steps.PREFLIGHT | steps.UNPINNED_PREFLIGHT | steps.SHARDED_PREFLIGHT
CASES = STEPS | PREFLIGHTS
PINNED = [case for case in CASES if case not in steps.UNPINNED_PREFLIGHT]

_STRING = r'"(?:[^"\\]|\\.)*"'
_METADATA = re.compile(rf', metadata=\{{(?:{_STRING}|[^"}}])*\}}')
_COMPUTATION = re.compile(r"(ENTRY )?(%[\w.-]+) \(.*\) -> .* \{")
_STRING_OR_NAME = re.compile(rf"{_STRING}|%[\w.-]+")


def normalise(hlo):
    """HLO text without metadata, and with computations and instructions numbered in order of appearance."""
    if "constant({...})" in hlo:
        raise ValueError("This HLO text leaves out the values of a large constant, so a digest would miss them.")
    computations, instructions, lines = {}, {}, []

    def rename(match):
        name = match[0]
        if name.startswith('"'):
            return name
        return computations.get(name) or instructions.setdefault(name, f"%{len(instructions)}")

    for line in re.sub(r"HloModule [^,\s]+", "HloModule", hlo).strip().splitlines():
        if header := _COMPUTATION.fullmatch(line):
            instructions.clear()
            computations[header[2]] = f"%computation{len(computations)}"
            line = f"{header[1] or ''}{header[2]} {{"  # The instructions repeat the shapes of the signature.
        lines.append(_STRING_OR_NAME.sub(rename, _METADATA.sub("", line)))
    return "\n".join(lines) + "\n"


def digest(program):
    return hashlib.sha256(program.encode()).hexdigest()


def chips_of(case):
    return steps.CHIPS if case in steps.MESH | steps.SHARDED_PREFLIGHT else 1


def write_programs(folder, cases):
    """Writes `folder/CASE.hlo` for each case, with one new process for each number of chips."""
    by_chips = defaultdict(list)
    for case in cases:
        by_chips[chips_of(case)].append(case)
    for chips, members in by_chips.items():
        with tempfile.TemporaryDirectory() as scratch:
            dump = f"{scratch}/dump"
            # The programs are dumped before any optimization, so the CPU's can be skipped.
            flags = (
                f"--xla_dump_to={dump} --xla_dump_hlo_as_text --xla_dump_large_constants "
                "--xla_backend_optimization_level=0"
            )
            arguments = (members, chips, str(folder.absolute()), dump)
            run_child(_write_here, *arguments, devices=chips, XLA_FLAGS=flags, **compiler.OFFLINE)


def read_program(folder, case):
    return (folder / f"{case}.hlo").read_text()


def _write_here(cases, chips, folder, dump):
    import torch_xla.runtime as xr

    if chips > 1:
        xr.use_spmd()
    gc.freeze()  # The collections below need not scan the imported libraries.
    for case in cases:
        torch.manual_seed(0)
        make = CASES[case]
        program = _preflight_program(make) if case in PREFLIGHTS else _steady_program(make(), Path(dump))
        Path(folder, f"{case}.hlo").write_text(program)
        gc.collect()  # A buffer's size depends on the buffers that are alive.


def _steady_program(step, dump):
    """The last program that two steps compile, which must be all that the third one runs."""
    sync()
    shutil.rmtree(dump, ignore_errors=True)
    for _ in range(2):
        step()
        sync()
    counters = Counters()
    step()
    sync()
    assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 1, [])
    return normalise(max(dump.glob("module_*.before_optimizations.txt")).read_text())


def _preflight_program(call_preflight):
    """A line of JSON with the other arguments of `compile_step`, and then its program."""
    from jax._src.lib import _jax

    calls, options = [], _jax.HloPrintOptions()
    options.print_large_constants = True

    def record(proto, donors, tables, topology, chips=1):
        arguments = {"donors": sorted(donors), "tables": sorted(tables), "topology": str(topology), "chips": chips}
        hlo = _jax.HloModule.from_serialized_hlo_module_proto(proto).to_string(options)
        calls.append(f"{json.dumps(arguments)}\n{normalise(hlo)}")

    with mock.patch.object(launch, "_run", child.compile_job), mock.patch.object(compiler, "compile_step", record):
        call_preflight()
    (program,) = calls
    return program


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"by default all of: {', '.join(PINNED)}")
    parser.add_argument("--rewrite", action="store_true", help="store the digests of these programs")
    arguments = parser.parse_args()
    cases = arguments.cases or PINNED
    if unknown := [case for case in cases if case not in CASES]:
        parser.error(f"There are no cases {unknown}. --help lists the cases.")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    write_programs(arguments.folder, cases)
    stored = json.loads(DIGESTS.read_text())
    found = {case: digest(read_program(arguments.folder, case)) for case in cases if case in PINNED}
    changed = [case for case in found if found[case] != stored.get(case)]
    print(f"{len(changed)} of {len(found)} pinned programs differ from their digests.", *changed, sep="\n")
    if arguments.rewrite:
        DIGESTS.write_text(json.dumps(stored | found, indent=2, sort_keys=True) + "\n")
    return bool(changed) and not arguments.rewrite


if __name__ == "__main__":
    sys.exit(main())
