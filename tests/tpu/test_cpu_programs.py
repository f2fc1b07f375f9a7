"""The optimized program of a real step on XLA's CPU device builds and copies nothing table-sized."""

import pytest

from tests.tpu import steps
from torch_tpu_embed._tpu import hlo

pytestmark = pytest.mark.xla

IN_PLACE = [
    "two_equal_stacks",
    "gradient_that_ignores_the_lookup",
    "two_lookups",
    "no_grad_lookup",
    "accumulation",
    "clipped_by_torch",
    "lookup_after_the_update",
    "two_updates_in_one_graph",
    "adam",
    "rowwise_adagrad",
    "bfloat16",
    "converted_with_device_ids",
    "vocabulary-1",
    "vocabulary-2",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    steps.dump_steps(folder, [*IN_PLACE, "naive"])
    return folder


def _is_table_sized(elements):
    """The smallest whole-table array, a bfloat16 table in 32-bit lanes, has half as many elements as its values."""
    return elements >= steps.ROWS * steps.DIM // 2


@pytest.mark.parametrize("name", IN_PLACE)
def test_nothing_table_sized_is_built_or_copied(folder, name):
    program = steps.program(folder, name, "after")
    written = [one for one in hlo.instructions(program) if one.opcode in ("scatter", "dynamic-update-slice")]
    assert any(_is_table_sized(elements) for one in written for elements, _ in one.arrays())
    assert hlo.arrays_built(program, _is_table_sized) == []


def test_a_rowwise_slot_is_not_copied_either(folder):
    program = steps.program(folder, "rowwise_adagrad", "after")
    sizes = {
        one.arrays()[0][0] for one in hlo.instructions(program) if one.opcode == "parameter" and "s32" in one.shape
    }
    (slot,) = {size for size in sizes if steps.ROWS <= size < steps.ROWS * 1.1}
    assert hlo.arrays_built(program, lambda elements: elements == slot) == []


def test_the_check_fails_on_a_naive_step(folder):
    built = hlo.arrays_built(steps.program(folder, "naive", "after"), _is_table_sized)
    assert any(instruction.endswith(" copy") for instruction in built)
