"""The programs that were compiled for a TPU are unchanged but for names, so the compiler's verdicts stand."""

import importlib.util
import json
import math
import re

import pytest

from tests.release import programs, steps

STORED = json.loads(programs.DIGESTS.read_text())
LARGE_BYTES = 16 * 10**6


def _marked(cases):
    def marks(case):
        needs = pytest.mark.jax if case in programs.PREFLIGHTS else pytest.mark.xla
        return [needs, pytest.mark.exhaustive] if case in steps.MANY_ROWS else [needs]

    return [pytest.param(case, marks=marks(case)) for case in cases]


def _written_with(case):
    """The cases that share a process with `case`."""
    if case in steps.MANY_ROWS:
        return tuple(steps.MANY_ROWS)
    runnable = programs.CASES if importlib.util.find_spec("jax_tpu_embedding") else programs.STEPS
    quick = [other for other in runnable if other not in steps.MANY_ROWS]
    return tuple(other for other in quick if programs.chips_of(other) == programs.chips_of(case))


@pytest.fixture(scope="module")
def program_of(tmp_path_factory):
    """A case's program. The first case that is asked for writes those of its whole group."""
    folder, errors = tmp_path_factory.mktemp("programs"), {}

    def program_of(case):
        group = _written_with(case)
        if group not in errors:
            errors[group] = None
            try:
                programs.write_programs(folder, group)
            except AssertionError as error:
                errors[group] = error
        assert (folder / f"{case}.hlo").exists(), f"The process failed at or before this case: {errors[group]}"
        return programs.read_program(folder, case)

    return program_of


@pytest.mark.parametrize("case", _marked(programs.PINNED))
def test_the_program_is_unchanged(program_of, case):
    assert programs.digest(program_of(case)) == STORED[case], "For a diff, see `python -m tests.release.programs -h`."


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", _marked(programs.PINNED))
def test_the_program_is_the_same_in_a_process_of_its_own(tmp_path, case):
    programs.write_programs(tmp_path, [case])
    assert programs.digest(programs.read_program(tmp_path, case)) == STORED[case]


def test_each_case_has_a_digest_of_its_own():
    assert STORED.keys() == set(programs.PINNED) and len(set(STORED.values())) == len(STORED)


def _entry(program):
    return program[program.index("\nENTRY ") :]


def _parameters(program):
    """The elements and bytes of each parameter of the entry computation, by number."""
    found = {}
    for bits, sizes, number in re.findall(r"= [a-z]+?(\d*)\[([\d,]*)\]\S* parameter\((\d+)\)", _entry(program)):
        elements = math.prod(int(size) for size in sizes.split(",") if size)
        found[int(number)] = (elements, elements * int(bits or 8) // 8)
    return found


@pytest.mark.parametrize("case", _marked(programs.STEPS))
def test_a_pinned_step_donates_its_buffers_and_none_is_small(program_of, case):
    program, chips = program_of(case), programs.chips_of(case)
    donors = {int(number) for number in re.findall(r"\((\d+), \{\}\)", program.splitlines()[0])}
    buffers = {
        int(number) for number in re.findall(r"= s32\[\d+,(?:128|256|384)\]\S* parameter\((\d+)\)", _entry(program))
    }
    assert buffers and buffers <= donors
    assert min(_parameters(program)[number][1] for number in buffers) >= chips * LARGE_BYTES


# What preflight passes to the compiler


def _arguments(program):
    return json.loads(program.splitlines()[0])


@pytest.mark.parametrize("case", _marked(programs.PREFLIGHTS))
def test_preflight_donates_the_tables_and_nothing_else(program_of, case):
    arguments, parameters = _arguments(program_of(case)), _parameters(program_of(case))
    large = {number: size for number, size in parameters.items() if size[1] >= LARGE_BYTES}
    assert large and arguments["donors"] == sorted(large)
    on_a_chip = sorted(
        [elements // arguments["chips"], size // arguments["chips"]] for elements, size in large.values()
    )
    assert [table for table in arguments["tables"] if table[1]] == on_a_chip


@pytest.mark.jax
@pytest.mark.parametrize(
    ("case", "topology", "chips", "fields"),
    [
        ("preflight_adagrad", "v5p:2x2x1", 1, 2),
        ("preflight_weighted", "v6e:2x4", 1, 3),
        ("preflight_bfloat16", "v4:2x2x1", 1, 1),
        ("preflight_embedding", "v5p:2x2x1", 1, 1),
        ("preflight_embedding_bag", "v5p:2x2x1", 1, 2),
        ("preflight_embedding_with_no_rule", "v5p:2x2x1", 1, 1),
        ("preflight_frozen", "v5p:2x2x1", 1, 2),
        ("preflight_no_rule", "v5p:2x2x1", 1, 2),
        ("preflight_sharded", "v5p:2x2x1", 4, 2),
        ("sparsecore_sgd_v5p", "v5p:2x2x1", 1, 1),
        ("sparsecore_adagrad_v5p_sharded", "v5p:2x2x1", 4, 2),
    ],
)
def test_preflight_counts_a_chips_share_of_the_weights_and_slots(program_of, case, topology, chips, fields):
    arguments = _arguments(program_of(case))
    assert (arguments["topology"], arguments["chips"]) == (topology, chips)
    table_bytes = sum(size for _, size in arguments["tables"])
    assert fields * steps.BUFFER_BYTES <= table_bytes < 1.1 * fields * steps.BUFFER_BYTES


@pytest.mark.jax
@pytest.mark.parametrize(("case", "cores"), [("sparsecore_sgd_v5p", 4), ("sparsecore_sgd_v6e_sharded", 2)])
def test_preflight_traces_the_real_ops_and_watches_for_copies_of_a_cores_share(program_of, case, cores):
    share, whole = _arguments(program_of(case))["tables"]
    assert share == [whole[0] // cores, 0]
    assert 'custom_call_target="SparseDenseMatmulOp"' in program_of(case)


@pytest.mark.jax
@pytest.mark.parametrize(("case", "unchanged"), [("preflight_frozen", 1), ("preflight_no_rule", 0)])
def test_preflight_returns_only_a_frozen_table_as_it_came(program_of, case, unchanged):
    entry = _entry(program_of(case))
    outputs = re.findall(r"%\d+", re.search(r"ROOT .* tuple\((.*)\)", entry)[1])
    parameters = re.findall(r"(%\d+) = \S+ parameter\(", entry)
    assert sum(output in parameters for output in outputs) == unchanged


# The normaliser

SAMPLE = """HloModule Step.9, buffer_donor={ (0, {}) }

%combine.1 (x.2: f32[], y.3: f32[]) -> f32[] {
  %x.2 = f32[] parameter(0)
  %y.3 = f32[] parameter(1)
  ROOT %add.4 = f32[] add(%x.2, %y.3)
}

ENTRY %Step.9 (p0.5: f32[8], p1.6: f32[8]) -> f32[] {
  %p0.5 = f32[8]{0} parameter(0), sharding={devices=[4]0,1,2,3}
  %p1.6 = f32[8]{0} parameter(1), metadata={op_name="a}b" source_line=3}, sharding={replicated}
  %subtract.7 = f32[8]{0} subtract(%p0.5, %p1.6)
  %call.7 = f32[8]{0} custom-call(%subtract.7), custom_call_target="Op", backend_config="%limit"
  %constant.8 = f32[] constant(0.5)
  ROOT %reduce.9 = f32[] reduce(%call.7, %constant.8), dimensions={0}, to_apply=%combine.1
}
"""


def _digest_after(*changes):
    text = SAMPLE
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return programs.digest(programs.normalise(text))


def test_names_ids_and_metadata_do_not_count():
    names = [("Step.9", "Other.77"), ("combine.1", "sum.40"), ("p0.5", "table.12"), ("x.2", "left")]
    assert _digest_after(*names, (', metadata={op_name="a}b" source_line=3}', "")) == _digest_after()


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(("constant(0.5)", "constant(0.25)"), id="constant"),
        pytest.param((" add(", " maximum("), id="op"),
        pytest.param(("(0, {})", "(1, {})"), id="donor"),
        pytest.param((", buffer_donor={ (0, {}) }", ""), id="no donor"),
        pytest.param(("f32[8]", "f32[16]"), id="shape"),
        pytest.param(("f32", "bf16"), id="dtype"),
        pytest.param(("(%p0.5, %p1.6)", "(%p1.6, %p0.5)"), id="operand order"),
        pytest.param(("parameter(1), meta", "parameter(2), meta"), id="parameter number"),
        pytest.param(("0,1,2,3", "3,2,1,0"), id="sharding"),
        pytest.param(("{replicated}", "{manual}"), id="sharding after metadata"),
        pytest.param(("%limit", "%other"), id="backend config"),
    ],
)
def test_all_else_counts(change):
    assert _digest_after(change) != _digest_after()


def test_a_constant_that_was_left_out_is_refused():
    with pytest.raises(ValueError, match="large constant"):
        _digest_after(("constant(0.5)", "constant({...})"))
