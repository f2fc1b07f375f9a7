"""A small recommender with its whole training state, and ways to look at checkpoints."""

import hashlib
import json
import re
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support.devices import sync
from torch_tpu_embed._checkpoint import chunks
from torch_tpu_embed._core import transfer
from torch_tpu_embed._modules.table_module import TableModule, table_ref

MANIFEST = "te-manifest.json"
BATCH = 12
TABLES = {
    "items": (203, 8, te.Adagrad(0.1)),
    "../a b": (3, 4, te.RowwiseAdagrad(0.2)),
    "users": (70, 8, te.Adagrad(0.05)),
    "tags.*": (50, 4, te.Adam(0.01)),
}


def use_small_pieces():
    """For child processes, which have no fixtures."""
    transfer.BLOCK_BYTES, chunks.FILE_BYTES = 1024, 2048


class Model(nn.Module):
    def __init__(self, seed=0, rules=True, device="cpu", **placement):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)  # replicas are threads, and share the global one
        features = {}
        for name, (size, dim, rule) in TABLES.items():
            values = torch.randn(size, dim, generator=generator)
            features[name] = te.FeatureConfig(te.TableConfig(size, dim, values, rule if rules else None, name=name))
        self.embedding = te.TPUEmbedding(features, device=device, **placement)
        head = nn.Linear(24, 40)
        for parameter in head.parameters():
            nn.init.normal_(parameter, std=0.2, generator=generator)
        self.head = head.to(device)

    def forward(self, ids):
        return self.head(torch.cat(list(self.embedding(ids).values()), 1))


class Run:
    """Training with a dense optimizer and a scheduler. With `ranks`, each takes its share of every batch."""

    def __init__(self, model, device="cpu", rank=0, ranks=1):
        self.model, self.device, self.step = model, device, 0
        self.share = slice(BATCH * rank // ranks, BATCH * (rank + 1) // ranks)
        self.dense = torch.optim.Adam(model.parameters(), 0.01)
        self.optimizer = te.EmbeddingOptimizer(model, dense=self.dense)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3, 6, 9], 0.7)

    def train(self, steps):
        for _ in range(steps):
            generator = torch.Generator().manual_seed(self.step)
            ids = {name: torch.randint(size, (BATCH, 3), generator=generator) for name, (size, *_) in TABLES.items()}
            self.optimizer.zero_grad()
            (self.model({name: one[self.share] for name, one in ids.items()}) - 1).square().mean().backward()
            self.optimizer.step()
            self.scheduler.step()
            sync(self.device)
            self.step += 1
        return self

    def save(self, path):
        extra = {"step": self.step, "dense": self.dense.state_dict(), "scheduler": self.scheduler.state_dict()}
        te.save(self.model, path, extra)
        return self

    def resume(self, path):
        extra = te.load(self.model, path)
        self.step = extra["step"]
        self.dense.load_state_dict(extra["dense"])
        self.scheduler.load_state_dict(extra["scheduler"])
        return self


def snapshot(model):
    """Copies of everything that a load may change, read without the code under test."""
    state = {key: value.detach().cpu().clone() for key, value in model.state_dict().items() if torch.is_tensor(value)}
    for name, module in model.named_modules():
        if isinstance(module, TableModule) and table_ref(module).is_stored:
            table = table_ref(module).stored_table
            state |= {f"{name}/{slot}": values.cpu().clone() for slot, values in table.slots().items()}
            state[f"{name}/lr"] = torch.tensor(table.rate.group["lr"], dtype=torch.float64)
    return state


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_refused(model, path, error, match):
    before = snapshot(model)
    with pytest.raises(error, match=match):
        te.load(model, path)
    assert_same(snapshot(model), before)


def contents(url):
    """The bytes of every file under a folder."""
    store, root = fsspec.core.url_to_fs(str(url))
    store.invalidate_cache()
    return {name.removeprefix(f"{root}/"): store.cat_file(name) for name in store.find(root)}


def numbered(number, rows=100):
    """A model whose every tensor tells which save it belongs to."""
    rule = te.Adagrad(number + 1, initial_accumulator_value=number + 1)
    model = nn.Sequential(te.Embedding(rows, 8, optimizer=rule), nn.Linear(8, 1))
    for tensor in (model[0].weight, *model[1].parameters()):
        nn.init.constant_(tensor, number)
    return model


def loaded_number(path, rows=100):
    number = te.load(model := numbered(0.5, rows), path)
    assert_same(snapshot(model), snapshot(numbered(number, rows)))
    return number


def top_level(url):
    store, root = fsspec.core.url_to_fs(str(url))
    store.invalidate_cache()
    return sorted(re.sub("-[0-9a-f]{16}$", "", Path(name).name) for name in store.ls(root, detail=False))


def read_manifest(folder):
    return json.loads((Path(folder) / MANIFEST).read_text())


def rewrite_manifest(folder, change):
    """Edits a manifest and gives it a right checksum, as docs/checkpoints.md says to."""
    manifest = read_manifest(folder)
    change(manifest)
    body = json.dumps({k: v for k, v in manifest.items() if k not in ("format", "version", "sha256")})[1:]
    head = f'{{"format": "torch-tpu-embed", "version": {manifest["version"]},\n'
    checksum = f' "sha256": "{hashlib.sha256(body.encode()).hexdigest()}",\n'
    (Path(folder) / MANIFEST).write_bytes((head + checksum + body).encode())
