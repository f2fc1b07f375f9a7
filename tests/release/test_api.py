"""Every name, argument and command of the release is still there. Optional ones may be added."""

import dataclasses
import json

import pytest

import torch_tpu_embed as te
from tests.release import api

RELEASED = json.loads(api.STORED.read_text())


def _accepts_the_same_calls(old, new):
    def positional(parameters):
        return [one for one in parameters if "POSITIONAL" in one.split()[1]]

    def is_optional(parameter):
        _, kind, *default = parameter.split()
        return bool(default) or kind.startswith("VAR_")

    return (
        [one for one in new if one in old] == old
        and positional(new)[: len(positional(old))] == positional(old)
        and all(is_optional(one) for one in new if one not in old)
    )


@pytest.mark.parametrize("package", RELEASED["exports"])
def test_every_name_is_still_exported(package):
    assert set(RELEASED["exports"][package]) <= set(api.resolve(package).__all__) <= set(dir(api.resolve(package)))


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_the_signature_gained_only_optional_arguments(path):
    assert _accepts_the_same_calls(RELEASED["signatures"][path], api.parameters_of(api.resolve(path)))


@pytest.mark.parametrize("path", RELEASED["properties"])
def test_the_property_remains(path):
    assert isinstance(api.resolve(path), property)


@pytest.mark.parametrize("path", RELEASED["fields"])
def test_the_dataclass_keeps_its_fields_in_order(path):
    old = RELEASED["fields"][path]
    assert [field.name for field in dataclasses.fields(api.resolve(path)) if field.name in old] == old


@pytest.mark.parametrize("path", RELEASED["bases"])
def test_the_class_keeps_its_bases_from_torch_and_python(path):
    assert set(RELEASED["bases"][path]) <= {base.__name__ for base in api.resolve(path).__mro__}


def test_prepare_keeps_its_arguments():
    prepare = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(4, 2))).prepare
    assert _accepts_the_same_calls(
        RELEASED["signatures"]["torch_tpu_embed.TPUEmbedding.forward"][1:], api.parameters_of(prepare)
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        pytest.param(lambda a, b=1, *, c=2: 0, True, id="same"),
        pytest.param(lambda a, b=1, d=3, *, e=4, c=2, **more: 0, True, id="optional added"),
        pytest.param(lambda a, b=1: 0, False, id="removed"),
        pytest.param(lambda x, b=1, *, c=2: 0, False, id="renamed"),
        pytest.param(lambda a, d=3, b=1, *, c=2: 0, False, id="inserted"),
        pytest.param(lambda a, b=2, *, c=2: 0, False, id="other default"),
        pytest.param(lambda a, *, b=1, c=2: 0, False, id="other kind"),
        pytest.param(lambda a, b=1, *, c=2, d: 0, False, id="required added"),
    ],
)
def test_the_comparison_of_signatures(new, accepted):
    assert _accepts_the_same_calls(api.parameters_of(lambda a, b=1, *, c=2: 0), api.parameters_of(new)) == accepted


def test_the_package_keeps_its_commands():
    assert set(RELEASED["commands"]) <= set(api.commands())
