import pytest

import torch_tpu_embed as te
from tests.support import golden


def grid(cases, variants):
    """Each case in each variant. XLA compiles slowly, so there the cases take turns and the rest are `exhaustive`."""
    parameters = []
    for number, case in enumerate(cases):
        for turn, (name, variant) in enumerate(variants.items()):
            parameters.append(pytest.param(case, variant, "cpu", id=f"cpu-{case['name']}-{name}"))
            marks = [pytest.mark.xla] + [pytest.mark.exhaustive] * (number % len(variants) != turn)
            parameters.append(pytest.param(case, variant, "xla", id=f"xla-{case['name']}-{name}", marks=marks))
    return parameters


@pytest.mark.parametrize(("case", "rule", "device"), grid(golden.LOOKUPS, {"parameter": None, "rule": te.Adagrad()}))
def test_lookup_equals_tensorflow(case, rule, device):
    golden.check_lookup(case, rule, device=device)


@pytest.mark.parametrize(("case", "way", "device"), grid(golden.TRAININGS, {"autograd": "autograd", "queue": "queue"}))
def test_training_equals_tensorflow(case, way, device):
    golden.check_training(case, way, device=device)
