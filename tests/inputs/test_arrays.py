"""Input from NumPy, pandas and pyarrow works, or the message names the conversion."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torch_tpu_embed as te
from tests.support import small
from tests.support.small import flat

COLUMNS = {
    "masked array": np.ma.array([1, 4], mask=False),
    "pandas": pd.Series([1, 4], index=[7, 3]),
    "nullable pandas": pd.Series([1, 4], dtype="Int64"),
    "pyarrow": pa.array([1, 4]),
    "chunked pyarrow": pa.chunked_array([[1], [4]]),
}
WITH_GAPS = {
    "filled": np.ma.array([1, 4], mask=[False, True]),
    "fillna": pd.Series([1, None], dtype="Int64"),
    "fill_null": pa.array([1, None]),
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_a_column_is_read(column):
    assert flat(small.embedding()(column)) == [2, 5]
    assert flat(small.embedding()(te.Ragged(column, [0, 2]))) == [7]


@pytest.mark.parametrize("fix", WITH_GAPS)
def test_missing_values_are_refused(fix):
    for use in (small.embedding(), lambda column: te.Ragged(column, [0, 2]), lambda row: te.Ragged.from_lists([row])):
        with pytest.raises(ValueError, match=rf"1 of the values are masked or missing.*\.{fix}\("):
            use(WITH_GAPS[fix])


@pytest.mark.parametrize("column", [pd.Series([[1, 2], [4]]), pa.array([[1, 2], [4]])], ids=["pandas", "pyarrow"])
def test_a_column_of_lists_names_its_conversion(column):
    with pytest.raises(ValueError, match="Ragged.from_lists"):
        small.embedding()(column)
    assert flat(small.embedding()(te.Ragged.from_lists(column))) == [5, 5]


@pytest.mark.parametrize("ids", [[1, 4], np.array([1, 4]), pd.Series([1, 4])], ids=["list", "array", "pandas"])
def test_a_drop_in_names_the_conversion(ids):
    with pytest.raises(TypeError, match=r"torch.tensor\("):
        te.Embedding(6, 1)(ids)


def test_a_list_names_its_conversion():
    with pytest.raises(ValueError, match="Convert a list with torch.tensor"):
        small.embedding()([1, 4])


def test_unsigned_offsets():
    ids, splits = torch.tensor([1, 2, 4]), torch.tensor([0, 2, 3], dtype=torch.uint64)
    bags = te.EmbeddingBag.from_pretrained(small.values(), mode="sum", optimizer=small.SGD)
    assert flat(bags(ids, splits[:-1])) == [5, 5] and flat(small.embedding()(te.Ragged(ids, splits))) == [5, 5]


@pytest.mark.parametrize(
    "ids",
    [torch.zeros((), dtype=torch.int8).expand(2**26, 2**25), np.broadcast_to(np.int8(0), (2**26, 2**25))],
    ids=["tensor", "array"],
)
def test_a_view_too_large_to_copy_is_refused(ids):
    modules = [small.embedding(), *([te.Embedding(6, 1), te.EmbeddingBag(6, 1)] if torch.is_tensor(ids) else [])]
    for module in modules:
        with pytest.raises(ValueError, match="over the limit"):
            module(ids)


def test_a_view_of_too_many_lengths_is_refused():
    with pytest.raises(ValueError, match="over the limit"):
        te.Ragged.from_lengths([], torch.zeros((), dtype=torch.int8).expand(2**51))


def test_namedtuples_match_by_name_if_they_have_the_same_fields():
    Config, Swapped, Other = (namedtuple("Features", names) for names in ("user item", "item user", "a b"))
    embedding = te.TPUEmbedding(Config(*[te.FeatureConfig(small.table(name)) for name in "ui"]), small.SGD)
    one, four = torch.tensor([1]), torch.tensor([4])
    for features in (Swapped(item=four, user=one), Other(one, four)):
        result = embedding(features)
        assert (flat(result.user), flat(result.item)) == ([2], [5])


def in_a_record(array):
    """A field of a packed record: its strides are no multiple of its size, and it is not aligned."""
    records = np.zeros(array.shape, [("pad", "i1"), ("field", array.dtype)])
    records["field"] = array
    return records["field"]


LAYOUTS = {
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "in a record": in_a_record,
    "long": lambda array: array.astype(np.longdouble if array.dtype.kind == "f" else np.ulonglong),
}


def every_use(given, length, keys, rule):
    """What each call that takes an array returns, when `given` lays the arrays out."""
    torch.manual_seed(0)
    ids, gains, splits = given(np.arange(length) + 1), given(np.arange(length) + 0.5), given(np.array([0, length]))
    rows, queries = given(np.arange(length * 2.0).reshape(length, 2)), torch.randn(length, 2)
    initializer = None if keys else given(np.arange(12.0).reshape(6, 2))
    model = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(6, 2, initializer, keys=keys, name="t")), rule)
    table, bags, weights = model.tables["t"], te.Ragged(ids, splits), te.Ragged(gains, splits)
    table.write_rows(ids, rows)
    served = te.unconvert(model, dtype=torch.int8)
    served.tables["t"].write_rows(ids, rows)
    results = [
        model(ids),
        model(bags, weights),
        model(te.Ragged.from_lengths(ids, given(np.array([length])))),
        table.read_rows(ids),
        None if isinstance(keys, te.Hashed) else table.top_k(queries[:1], 1, exclude=bags),
        None if keys else table.cross_entropy(queries, ids),
        te.sampled_softmax(queries, queries, ids, log_q=gains),
        served(ids),
        served((ids, given(np.array([0]))), gains),
        served.tables["t"].read_rows(ids),
    ]
    table.reset_rows(ids)
    return [*results, table.read_rows(ids)]


@pytest.fixture
def _repeat_warnings():
    """torch otherwise warns of a read-only array once in a process."""
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


@pytest.mark.usefixtures("_repeat_warnings")
@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
@pytest.mark.parametrize("rule", [None, small.SGD], ids=["no rule", "sgd"])
@pytest.mark.parametrize("keys", [None, te.Hashed(), te.Vocabulary()], ids=["rows", "hashed", "vocabulary"])
@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_is_read_in_any_layout(layout, length, keys, rule):
    found, expected = (every_use(given, length, keys, rule) for given in (LAYOUTS[layout], np.array))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
