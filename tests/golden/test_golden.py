import pytest

import torch_tpu_embed as te
from tests.support import golden


def name_of(case):
    return case["name"]


@pytest.mark.parametrize("rule", [None, te.Adagrad()], ids=["parameter", "rule"])
@pytest.mark.parametrize("case", golden.LOOKUPS, ids=name_of)
def test_lookup_equals_tensorflow(case, rule, device):
    golden.check_lookup(case, rule, device=device)


@pytest.mark.parametrize("way", ["autograd", "queue"])
@pytest.mark.parametrize("case", golden.TRAININGS, ids=name_of)
def test_training_equals_tensorflow(case, way, device):
    golden.check_training(case, way, device=device)
