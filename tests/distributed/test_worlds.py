"""Every scenario, in each world where it applies. `-k name` or `-k mesh4` selects some."""

import pytest

from tests.distributed import (
    drop_ins,
    exchanges,
    groups,
    keys,
    moments,
    monitoring,
    programs,
    retrieval,
    rows,
    sharded_dense,
    spmd,
    tools,
    training,
    worlds,
)

MODULES = (
    exchanges,
    training,
    drop_ins,
    rows,
    retrieval,
    groups,
    monitoring,
    sharded_dense,
    programs,
    spmd,
    tools,
    keys,
    moments,
)


@pytest.mark.parametrize("case", worlds.cases(*map(vars, MODULES)))
def test_scenario(case, check_scenario):
    check_scenario(case)
