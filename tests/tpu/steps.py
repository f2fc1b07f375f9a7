"""Real training steps on XLA's CPU device, and the programs that XLA dumps for them."""

import shutil
from pathlib import Path

import torch

import torch_tpu_embed as te
from tests.support.devices import run_child, sync

ROWS, DIM, SAMPLES = 60_000, 64, 64


def dump_steps(folder, names):
    """Runs the named functions of this module in one child, and keeps each one's programs in `folder / name`.

    A name may end with arguments, each after a dash.
    """
    flags = f"--xla_dump_to={folder / 'dump'} --xla_dump_hlo_as_text"
    run_child(_run_steps, str(folder), list(names), XLA_FLAGS=flags)


def program(folder, name, stage):
    """The last program that the case compiled, which is the one that every later step runs."""
    return max((folder / name).glob(f"module_*{stage}_optimizations.txt")).read_text()


def _run_steps(folder, names):
    import torch_xla  # noqa: F401  (registers the device)

    dump = Path(folder, "dump")
    for name in names:
        function, *arguments = name.split("-")
        step = globals()[function](*arguments)
        sync()
        shutil.rmtree(dump, ignore_errors=True)
        for _ in range(3):
            step()
            sync()
        dump.rename(Path(folder, name))


def _ids(rows=ROWS):
    return te.Ragged.from_lengths(torch.randint(rows, (4 * SAMPLES,)), torch.full((SAMPLES,), 4))


def _model(*rules, dtype=torch.float32):
    tables = [te.TableConfig(ROWS, DIM, torch.nn.init.ones_, rule, dtype=dtype) for rule in rules]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], device="xla")
    return lambda: torch.cat(embedding([_ids() for _ in rules]), 1), te.EmbeddingOptimizer(embedding)


def _squares(*rules, dtype=torch.float32):
    look_up, optimizer = _model(*rules, dtype=dtype)

    def step():
        look_up().square().sum().backward()
        optimizer.step()

    return step


def two_equal_stacks():
    return _squares(te.Adagrad(0.1), te.Adagrad(0.1, epsilon=1e-8))


def adam():
    return _squares(te.Adam(0.1))


def rowwise_adagrad():
    return _squares(te.RowwiseAdagrad(0.1))


def bfloat16():
    return _squares(te.Adagrad(0.1), te.SGD(0.1), dtype=torch.bfloat16)


def _with_loss(loss_of, backwards=1):
    """`loss_of` takes a function that makes a lookup. Its result stays alive across the sync."""
    look_up, optimizer = _model(te.Adagrad(0.1), te.Adam(0.1))
    kept = []

    def step():
        kept.clear()
        for _ in range(backwards):
            loss, *others = loss_of(look_up)
            loss.backward()
            kept.extend([loss.detach(), *others])
        optimizer.step()

    return step


def gradient_that_ignores_the_lookup():
    return _with_loss(lambda look_up: [look_up().sum()])


def two_lookups():
    return _with_loss(lambda look_up: [look_up().sum() + look_up().square().sum()])


def no_grad_lookup():
    return _with_loss(lambda look_up: [look_up().sum(), torch.no_grad()(look_up)()])


def accumulation():
    return _with_loss(lambda look_up: [look_up().sum()], backwards=3)


def clipped_by_torch():
    look_up, optimizer = _model(te.Adagrad(0.1), te.Adagrad(0.1))
    weights = [group["params"][0] for group in optimizer.param_groups]

    def step():
        look_up().square().sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, 0.5)  # torch-xla's
        torch.nn.utils.clip_grad.clip_grad_norm_(weights, 0.3)
        torch.nn.utils.clip_grad_value_(weights, 0.01)
        optimizer.step()

    return step


def lookup_after_the_update():
    look_up, optimizer = _model(te.Adagrad(0.1))
    kept = [None]

    def step():
        look_up().sum().backward()
        optimizer.step()
        with torch.no_grad():
            kept[0] = look_up()

    return step


def two_updates_in_one_graph():
    step = gradient_that_ignores_the_lookup()
    return lambda: (step(), step())


def vocabulary(lookups):
    """Every lookup writes new rows before it reads."""
    table = te.EmbeddingBag(ROWS, DIM, keys=te.Vocabulary(), optimizer=te.Adagrad(0.1), device="xla")
    optimizer, kept = te.EmbeddingOptimizer(table), [None]

    def step():
        kept[0] = sum(table(_ids(2**62)).sum() for _ in range(int(lookups)))
        kept[0].backward()
        optimizer.step()

    return step


def naive():
    """Adagrad on the rows looked up, written the obvious way."""
    weight, accumulator = torch.zeros(ROWS, DIM, device="xla"), torch.ones(ROWS, DIM, device="xla")
    kept = [None]

    def step():
        ids = torch.randperm(ROWS)[:SAMPLES].to("xla")
        kept[0] = weight.index_select(0, ids).sum()
        gradient = torch.ones(SAMPLES, DIM, device="xla")
        accumulator.index_add_(0, ids, gradient.square())
        weight.index_add_(0, ids, -0.1 * gradient / accumulator.index_select(0, ids).sqrt())

    return step


class _Recommender(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = torch.nn.ModuleList(tables)
        self.head = torch.nn.Linear(len(tables) * DIM, 1)

    def forward(self, columns):
        return self.head(torch.cat([table(ids) for table, ids in zip(self.tables, columns)], 1))


def _train(model, make_input):
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.Adam(model.parameters()))

    def step():
        optimizer.zero_grad()
        model(make_input()).square().mean().backward()
        optimizer.step()

    return step


def converted_with_device_ids():
    tables = [torch.nn.EmbeddingBag(ROWS, DIM) if i % 2 else torch.nn.Embedding(ROWS, DIM) for i in range(26)]
    model = te.convert(_Recommender(tables), te.Adagrad(0.1)).to("xla")
    shapes = [(SAMPLES, 3) if i % 2 else (SAMPLES,) for i in range(26)]
    return _train(model, lambda: [torch.randint(ROWS, shape).to("xla") for shape in shapes])


GIGABYTE_ROWS = 10**9 // (4 * DIM)


def gigabyte_with_a_dense_head():
    table = te.TableConfig(GIGABYTE_ROWS, DIM, torch.nn.init.ones_)
    embedding = te.TPUEmbedding(te.FeatureConfig(table), te.Adagrad(0.1), device="xla")
    head = torch.nn.Sequential(torch.nn.Linear(DIM, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)).to("xla")
    return _train(torch.nn.Sequential(embedding, head), lambda: torch.randint(GIGABYTE_ROWS, (2048, 4)))


SEARCHED_DIM = 8


def _searched(rows):
    table = te.TableConfig(rows, SEARCHED_DIM, torch.nn.init.ones_, name="items")
    embedding = te.TPUEmbedding(te.FeatureConfig(table), te.SGD(0.1), device="xla")
    return embedding.tables["items"], torch.ones(2, SEARCHED_DIM).to("xla"), te.EmbeddingOptimizer(embedding)


def top_k(rows):
    (table, queries, _), kept = _searched(int(rows)), [None]

    def step():
        kept[0] = table.top_k(queries, 5, exclude=te.Ragged.from_lists([[3], []]))

    return step


def softmax(rows):
    """The loss and both gradients, with no update."""
    (table, queries, optimizer), kept = _searched(int(rows)), [None]

    def step():
        optimizer.zero_grad()
        kept[0] = queries.detach().requires_grad_()
        table.cross_entropy(kept[0], [3, 14]).backward()

    return step


SOFTMAX_ROWS = 2**18


def softmax_step(max_norm=None):
    tables = [te.TableConfig(rows, DIM, torch.nn.init.ones_, name=str(rows)) for rows in (SOFTMAX_ROWS, 1000)]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], te.Adagrad(0.1), device="xla")
    optimizer = te.EmbeddingOptimizer(embedding)

    def step():
        queries = sum(embedding([torch.arange(4)] * 2))
        embedding.tables[str(SOFTMAX_ROWS)].cross_entropy(queries, range(4)).backward()
        if max_norm:
            te.clip_grad_norm_(embedding, max_norm)
        optimizer.step()

    return step


def clipped_softmax_step():
    return softmax_step(max_norm=0.5)
