"""The library agrees with the dictionary model on one device. tests/distributed/keys.py has the sharded cases."""

import pytest

from tests.distributed.worlds import World
from tests.keys.programs import Program
from tests.support.devices import sync


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= 12)) for n in range(200)])
def test_a_random_program(seed, tmp_path):
    Program(World("alone", 1, {"device": "cpu"}), seed, tmp_path).run(120)


@pytest.mark.xla
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= 1)) for n in range(6)])
def test_a_random_program_on_xla(seed, tmp_path):
    Program(World("alone", 1, {"device": "xla"}, sync=sync), seed, tmp_path).run(120 if seed else 30)
