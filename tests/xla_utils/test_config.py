import numpy as np
import pytest

from xla_utils import Config, Feed, Fetch, validate_config

FETCH = [Fetch("out")]
BAD_FEEDS = [
    ([Feed("")], "node_name must be non-empty"),
    ([Feed("foo", -1)], "output_index must be positive"),
    ([Feed("foo", name="same"), Feed("bar", name="same")], "duplicate feed name"),
    ([Feed("foo", name="conflict"), Feed("bar", name="conflict_data")], "conflicting feed name"),
    ([Feed("foo", name="conflict_data"), Feed("bar", name="conflict")], "conflicting feed name"),
    ([Feed("foo", shape=[2, -1])], "shape must list sizes"),
    ([Feed("foo", shape=3)], "shape must list sizes"),
    ([Feed("foo", dtype="float32")], "dtype must be a torch.dtype"),
    ([Feed("foo", 0.5)], "output_index must be positive"),
    (["foo"], "each feed must be a Feed"),
]


@pytest.mark.parametrize(
    "config",
    [
        Config([Feed("foo", 123, "foo_debug"), Feed("bar")], [Fetch("baz", 456, "baz_debug"), Fetch("banana")]),
        Config([Feed("a"), Feed("b")], [Fetch("c"), Fetch("d")]),  # empty names never clash
        Config([Feed("a", name="n"), Feed("b", name="m")], [Fetch("c", name="n"), Fetch("d", name="m_data")]),
        Config([Feed("a", np.int64(1), shape=[None, 0, np.int32(3)])], FETCH),
    ],
)
def test_valid(config):
    assert validate_config(config) is None


@pytest.mark.parametrize("fetches", [FETCH, []], ids=["with fetches", "the feed's error wins"])
@pytest.mark.parametrize(("feeds", "message"), BAD_FEEDS)
def test_bad_feeds(feeds, message, fetches):
    with pytest.raises(ValueError, match=message):
        validate_config(Config(feeds, fetches))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config(), "fetches must be specified"),
        (Config([Feed("foo")]), "fetches must be specified"),
        (Config([], [Fetch("")]), "node_name must be non-empty"),
        (Config([], [Fetch("foo", -1)]), "output_index must be positive"),
        (Config([], [Fetch("a", name="same"), Fetch("b", name="same")]), "duplicate fetch name"),
        (
            Config([], [Fetch("a", name="conflict"), Fetch("b", name="conflict_data")]),
            "conflicting fetch name",
        ),
        (Config([], [Feed("a")]), "each fetch must be a Fetch"),
        ({"fetches": FETCH}, "expected a Config"),
    ],
)
def test_bad_fetches(config, message):
    with pytest.raises(ValueError, match=message):
        validate_config(config)


def test_a_config_keeps_its_own_lists():
    fetches = [Fetch("a")]
    config = Config([Feed("b", shape=[1])], fetches)
    fetches.clear()
    assert {config} == {Config((Feed("b", shape=(1,)),), (Fetch("a"),))}
    with pytest.raises(ValueError, match="fetches must be a list"):
        Config(fetches=Fetch("a"))
