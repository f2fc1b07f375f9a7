"""One shard alone keeps the contract of every exchange."""

import pytest

from tests.distributed import exchanges
from tests.distributed.worlds import World
from tests.support.devices import sync

CONTRACT = [one for one in vars(exchanges).values() if hasattr(one, "is_exhaustive_in")]


@pytest.mark.parametrize("clause", CONTRACT)
def test_alone(clause, device):
    clause(World("alone", 1, {"device": device}, sync=lambda: sync(device)))
