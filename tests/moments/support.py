"""A model whose values say which key and which step they belong to, each kind of copy of it, and interruptions."""

import contextlib
import copy
import io
import pickle
import random
import sys
import tempfile

import torch
from torch import nn

import torch_tpu_embed as te
from tests.support.devices import sync

CAPACITY, ROWS, DIM = 24, 40, 2
ENDS = torch.tensor([0, ROWS - 1])


def remember(rows, slots, gradient, rate):
    """With the loss of `Model`, a step sets a row and its slot to the row's key."""
    return rows - gradient, {"memory": rows - gradient}


class Model(nn.Module):
    """A key's row and slot hold the key, or zeros before its first step. The counters all hold the number of steps."""

    def __init__(self, device="cpu", min_count=1, dense_device=None, **placement):
        super().__init__()
        keys, rule = te.Vocabulary(min_count), te.CustomRule(remember, {"memory": 0.0})
        tables = [te.TableConfig(CAPACITY, DIM, nn.init.zeros_, rule, name=name, keys=keys) for name in "ab"]
        self.keyed = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], device=device, **placement)
        self.counters = nn.ModuleList(
            te.Embedding(ROWS, DIM, _weight=torch.zeros(ROWS, DIM), optimizer=te.SGD(1.0), device=device, **placement)
            for _ in range(2)
        )
        self.dense = nn.Parameter(torch.zeros(1).to(dense_device or device))

    def forward(self, keys):
        activations = self.keyed([keys, keys])
        errors = sum((rows - keys[:, None].float().to(rows.device)).square().sum() / 2 for rows in activations)
        return (errors - sum(counter(ENDS).sum() for counter in self.counters)).to(self.dense.device) - self.dense.sum()

    def ignore(self, *_):
        """A hook that makes its module refer to the whole model."""


class Run:
    """A model in training. Each batch has distinct keys, about half of them new, so that the vocabularies evict."""

    def __init__(self, seed=0, steps=0, **options):
        self.model, self._random = Model(**options), random.Random(seed)
        self.optimizer = te.EmbeddingOptimizer(self.model, dense=torch.optim.SGD([self.model.dense], 1.0))
        self.table, self._first = self.model.keyed.tables["a"], 1000 * seed + 1
        for _ in range(steps):
            self.step()

    def batch(self):
        self._first += 4
        return torch.tensor(self._random.sample(range(self._first, self._first + 16), 8))

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.batch()).backward()
        self.optimizer.step()
        sync(self.model.dense.device)


def assert_own_rows(keys, rows):
    is_own = (rows == keys[:, None]).all(1) | (rows == 0).all(1)
    assert is_own.all(), f"The keys {keys[~is_own].tolist()} have the rows {rows[~is_own].tolist()}."
    assert len(keys.unique()) == len(keys)


def assert_keys_have_own_rows(model):
    for name in "ab":
        table = model.keyed.tables[name]
        rows = table.read_rows(keys := table.keys())
        assert_own_rows(keys, rows)
        if isinstance(model.keyed, te.TPUEmbedding):
            assert torch.equal(table.read_rows(keys, "memory"), rows)


def counts(*tensors):
    return {value for tensor in tensors for value in tensor.detach().cpu().flatten().tolist()}


def assert_one_moment(model):
    assert_keys_have_own_rows(model)
    assert len(counts(model.dense, *(counter.weight.detach().cpu()[ENDS] for counter in model.counters))) == 1


def assert_each_table_is_of_one_moment(model):
    assert_keys_have_own_rows(model)
    assert all(len(counts(counter.read_rows(ENDS))) == 1 for counter in model.counters)


# Each of these copies a run's tables, and returns a function that checks the copy.


def save(run):
    folder = tempfile.TemporaryDirectory()
    te.save(run.model, folder.name)

    def check():
        with folder:
            te.load(model := Model(), folder.name)
        assert_one_moment(model)

    return check


def unconvert(run):
    served = te.unconvert(run.model)
    return lambda: assert_one_moment(served)


def deepcopy(run):
    model = copy.deepcopy(run.model)
    return lambda: assert_each_table_is_of_one_moment(model)


def pickled(run):
    data = pickle.dumps(run.model)
    return lambda: assert_each_table_is_of_one_moment(pickle.loads(data))


def torch_save(run):
    torch.save(run.model, file := io.BytesIO())
    return lambda: assert_each_table_is_of_one_moment(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def _check_entries(entries, field):
    is_used = entries["vocabulary_last_seen"] > 0
    assert_own_rows(entries["vocabulary_keys"][is_used], entries[field][is_used])


def state_dict(run):
    state = run.table.state_dict()
    return lambda: _check_entries(state, "weight")


def optimizer_state(run):
    state = run.optimizer.state_dict()["state"][0]
    return lambda: _check_entries(state, "memory")


def read_rows(run):
    keys = run.table.keys()
    rows, ends = run.table.read_rows(keys), run.model.counters[0].read_rows(ENDS)

    def check():
        assert_own_rows(keys, rows)
        assert len(counts(ends)) == 1

    return check


COPIES = [save, unconvert, deepcopy, pickled, torch_save, state_dict, optimizer_state, read_rows]


@contextlib.contextmanager
def at_event(number, action, events=("call",)):
    """Calls `action` as a signal handler would be called, at the `number`th entry to a Python function.

    The list that it gives gets an entry for each function that was entered until then.
    """
    entered = []

    def profile(frame, event, _):
        if event in events and frame.f_code.co_filename != __file__:
            entered.append(frame.f_code)
            if len(entered) == number + 1:
                sys.setprofile(None)
                action()

    sys.setprofile(profile)
    try:
        yield entered
    finally:
        sys.setprofile(None)


def interrupt():
    raise KeyboardInterrupt


def event_numbers(work, is_exhaustive, events=("call",)):
    """Every event of `work`, or a seeded sample of the first and the last entries to the package's functions."""
    with at_event(-2, None, events) as entered:
        work()
    if is_exhaustive:
        return range(len(entered))
    own = [(code, number) for number, code in enumerate(entered) if "torch_tpu_embed" in code.co_filename]
    numbers = sorted({*dict(own).values(), *dict(reversed(own)).values()})
    return random.Random(0).sample(numbers, min(len(numbers), 60))
