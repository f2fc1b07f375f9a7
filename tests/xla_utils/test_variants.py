import dataclasses
import json

import pytest
import torch

from xla_utils import VariantRegistry, variants


@dataclasses.dataclass
class Value:
    number: object = 0
    early_exit: bool = False

    variant_name = "TEST Value"


class Unknown(Value):
    """Lookup is by exact type, so a subclass has no callbacks."""


def unless_flagged(message, function):
    def callback(value, *rest):
        if value.early_exit:
            raise RuntimeError(message)
        return function(value, *rest)

    return callback


@pytest.fixture
def registry():
    registry = VariantRegistry()
    registry.register_shape(Value, unless_flagged("early exit!", lambda value: (-0xDEAD,)))
    registry.register_decode("TEST Value", lambda data: Value(**json.loads(data)))
    registry.register_copy("host_to_device", Value, lambda value, copy: Value(copy(value.number)))
    for device, zero, sign in (("cpu", 1, 1), ("xla", 2, -1)):
        zeros = unless_flagged("early exit zeros_like", lambda value, zero=zero: Value(zero))
        add = unless_flagged("early exit add", lambda a, b, sign=sign: Value(sign * (a.number + b.number)))
        registry.register_unary("zeros_like", device, Value, zeros)
        registry.register_binary("add", device, Value, add)
    return registry


def test_shape(registry):
    assert registry.get_shape(Unknown) is None
    assert registry.shape(Value()) == registry.get_shape(Value)(Value()) == (-0xDEAD,)
    with pytest.raises(RuntimeError, match="early exit!"):
        registry.shape(Value(early_exit=True))


def test_decode(registry):
    assert registry.get_decode("unknown") is None
    value = Value(3, early_exit=True)
    assert registry.decode("TEST Value", json.dumps(dataclasses.asdict(value)).encode()) == value
    with pytest.raises(ValueError, match="name must be a non-empty string"):
        registry.register_decode("", Value)
    registry.register_decode("other", Value)
    with pytest.raises(ValueError, match="decoder for 'other' returned a value of type 'TEST Value'"):
        registry.decode("other", b"")


def test_copy(registry, device):
    assert registry.get_copy("device_to_device", Value) is None
    copied = registry.copy("host_to_device", Value(torch.tensor(0)), lambda t: (t + 0xDEAD).to(device))
    assert (copied.number.device.type, copied.number.item()) == (device, 0xDEAD)
    with pytest.raises(ValueError, match="direction must be one of host_to_device"):
        registry.register_copy("sideways", Value, print)


@pytest.mark.parametrize(("key", "zero", "total"), [("cpu", 1, 7), ("xla", 2, -7)])
def test_unary_and_binary(registry, device, key, zero, total):
    three, four = torch.tensor(3).to(device), torch.tensor(4).to(device)
    assert registry.get_unary("zeros_like", key, Unknown) is None
    assert registry.get_binary("add", key, Unknown) is None
    assert registry.unary("zeros_like", key, Value(three)) == Value(zero)
    assert registry.binary("add", key, Value(three), Value(four, early_exit=True)).number.item() == total
    with pytest.raises(RuntimeError, match="early exit zeros_like"):
        registry.unary("zeros_like", key, Value(early_exit=True))
    with pytest.raises(RuntimeError, match="early exit add"):
        registry.binary("add", key, Value(three, early_exit=True), Value(four))
    with pytest.raises(ValueError, match="different type ids, Value and Unknown"):
        registry.binary("add", key, Value(), Unknown())


KEYS = [
    ("shape", (Value,)),
    ("decode", ("TEST Value",)),
    ("copy", ("host_to_device", Value)),
    *(("unary", ("zeros_like", device, Value)) for device in ("cpu", "xla")),
    *(("binary", ("add", device, Value)) for device in ("cpu", "xla")),
]


@pytest.mark.parametrize(("kind", "key"), KEYS)
def test_a_duplicate_is_refused_and_the_first_stays(registry, kind, key):
    assert getattr(VariantRegistry(), f"get_{kind}")(*key) is None
    first = getattr(registry, f"get_{kind}")(*key)
    with pytest.raises(ValueError, match="Value already registered"):
        getattr(registry, f"register_{kind}")(*key, print)
    assert getattr(registry, f"get_{kind}")(*key) is first


@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [
        ("shape", (Unknown(),), "no shape function for Unknown"),
        ("decode", ("nothing", b""), "no decode function for nothing"),
        ("copy", ("device_to_host", Value(), print), r"no copy function \(device_to_host\) for Value"),
        ("unary", ("conj", "cpu", Value()), r"no unary function \(conj on cpu\) for Value"),
        ("binary", ("add", "cuda", Value(), Value()), r"no binary function \(add on cuda\) for Value"),
    ],
)
def test_dispatch_without_a_callback(registry, kind, args, message):
    with pytest.raises(ValueError, match=message):
        getattr(registry, kind)(*args)


@pytest.mark.parametrize(("value", "zero", "double"), [(3, 0, 6), (1.5, 0.0, 3.0), (True, False, True)])
def test_the_global_registry_knows_numbers(value, zero, double):
    name = type(value).__name__
    results = [
        variants.decode(name, json.dumps(value).encode()),
        variants.unary("zeros_like", "cpu", value),
        variants.binary("add", "cpu", value, value),
    ]
    assert repr(results) == repr([value, zero, double])
    assert variants.shape(value) == ()
    with pytest.raises(ValueError, match=f"JSON text of one {name}"):
        variants.decode(name, b"[" * 100_000)
