import collections
import dataclasses
import json

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.testing import assert_close

import torch_tpu_embed as te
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


Pair = collections.namedtuple("Pair", "left right")


def nested(leaf):
    return {"list": [leaf(2), (leaf(3), None)], "pair": Pair(leaf(1), collections.OrderedDict(inner=leaf(4)))}


def test_containers_are_walked_and_keep_their_types():
    registry, value = VariantRegistry(), nested(torch.ones)
    assert registry.shape(value) == nested(lambda size: (size,))
    results = [
        (registry.unary("zeros_like", "cpu", value), torch.zeros),
        (registry.binary("add", "cpu", value, value), lambda size: torch.full((size,), 2.0)),
        (registry.copy("device_to_host", value, torch.neg), lambda size: -torch.ones(size)),
        (value, torch.ones),
    ]
    for result, leaf in results:
        assert repr(result) == repr(nested(leaf))
    assert registry.unary("conj", "cpu", [torch.tensor(1j)])[0].item() == -1j


def test_a_whole_batch_moves(device):
    batch = {"bags": te.Ragged.from_lists([[4, 5], []]), "dense": [torch.ones(2, 3)], "step": 7, "split": "train"}
    moved = variants.copy("host_to_device", batch, lambda tensor: tensor.to(device))
    assert {moved["bags"].values.device.type, moved["dense"][0].device.type} == {device}
    assert (moved["step"], moved.pop("split")) == (7, "train")
    assert variants.shape(moved) == {"bags": (2, None), "dense": [(2, 3)], "step": ()}


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_packed_sequence_moves_as_its_own_method_moves_it(is_sorted, device):
    packed = pack_sequence([torch.randn(n, 2) for n in ([3, 1] if is_sorted else [1, 3])], enforce_sorted=is_sorted)
    (moved,) = variants.copy("host_to_device", [packed], lambda tensor: tensor.to(device))
    assert type(moved) is type(packed) and moved.batch_sizes.is_cpu
    assert_close(moved, packed.to(device))
    assert_close(variants.copy("device_to_host", moved, torch.Tensor.cpu), packed)


def test_operations_on_a_packed_sequence_leave_its_lengths_and_order():
    rows = [torch.randn(1, 2), torch.randn(3, 2)]
    a, b, other = (pack_sequence(sequences, enforce_sorted=False) for sequences in (rows, rows, rows[::-1]))
    assert_close(unpack_sequence(variants.binary("add", "cpu", a, b)), [row * 2 for row in rows])
    assert_close(unpack_sequence(variants.unary("zeros_like", "cpu", a)), [row * 0 for row in rows])
    with pytest.raises(ValueError, match="same lengths and order"):
        variants.binary("add", "cpu", a, other)


def test_dicts_are_added_by_key_and_a_parameter_is_a_tensor():
    a, b = {"x": torch.nn.Parameter(torch.ones(1)), "y": 1}, {"y": 10, "x": torch.ones(1)}
    assert_close(variants.binary("add", "cpu", a, b), {"x": torch.tensor([2.0]), "y": 11})


def test_a_registration_overrides_a_default(registry):
    registry.register_shape(torch.Tensor, torch.numel)
    registry.register_shape(list, len)
    assert registry.shape((torch.nn.Parameter(torch.ones(2, 3)), [0, 0], Value())) == (6, 2, (-0xDEAD,))


def test_a_container_with_a_meaning_on_one_device_is_not_walked_on_another(registry):
    registry.register_binary("add", "cpu", Pair, lambda a, b: Pair(a.left, a.right + b.right))
    pair = Pair(torch.tensor(1), torch.tensor(2))
    assert registry.binary("add", "cpu", [pair], [pair]) == [(1, 4)]
    with pytest.raises(ValueError, match=r"no binary function \(add on xla\) for Pair"):
        registry.binary("add", "xla", pair, pair)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"x": 1}, {"y": 1}, r"same keys, but only one has \['x', 'y'\]"),
        ([1], [1, 2], "same length, got 1 and 2"),
        ([1], (1,), "different type ids, list and tuple"),
        ([None], [1], "different type ids, NoneType and int"),
        ([Value()], [Value()], "no binary function .* for Value"),
    ],
)
def test_containers_that_do_not_match_are_refused(a, b, message):
    with pytest.raises(ValueError, match=message):
        variants.binary("add", "cpu", a, b)


def test_a_container_that_holds_itself_is_refused():
    value = []
    value.append(value)
    with pytest.raises(ValueError, match="nested more than 100 deep, or contains itself"):
        variants.shape(value)
