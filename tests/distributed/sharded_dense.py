"""Scenarios for dense layers under FSDP2, and for torch's own distributed checkpoints."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import torch_tpu_embed as te
from tests.checkpoint.test_ranks import shared_folder
from tests.distributed.twins import close, values
from tests.distributed.worlds import scenario
from tests.ecosystem import test_dcp
from tests.support.docs import run_recipe
from torch_tpu_embed._tensors.dtensors import whole


class Model(nn.Module):
    """Its layers do not divide evenly among ranks, and one has fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.items = nn.EmbeddingBag(37, 4, _weight=values(37, 4))
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
        for seed, parameter in enumerate(self.layers.parameters()):
            parameter.data = values(parameter.numel(), 1, seed=seed).view(parameter.shape)

    def forward(self, ids):
        return self.layers(self.items(ids)).sin().mean()


def start(world, shape=None):
    """With no `shape` of a mesh, nothing is sharded."""
    from torch.distributed.fsdp import fully_shard

    model = te.convert(Model(), te.Adagrad(0.1), **world.placement if shape else world.alone)
    if shape:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
        fully_shard(model.layers[0], mesh=mesh)
        fully_shard(model, mesh=mesh, ignored_params=set(te.table_parameters(model)))
    dense = torch.optim.Adam(model.parameters(), 0.05)
    return model, te.EmbeddingOptimizer(model, dense=dense), dense


def train(model, optimizer, steps, share=slice(None)):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        model((torch.arange(24) * (2 * step + 5) % 37).view(8, 3)[share]).backward()
        norms.append(te.clip_grad_norm_(model, 0.05))
        optimizer.step()
    assert all(type(norm) is torch.Tensor and norm > 0.05 for norm in norms)
    return {"norms": torch.stack(norms)} | {key: whole(value).clone() for key, value in model.state_dict().items()}


@scenario(["gloo2"])
def fsdp_clips_saves_and_reshards(world):
    shapes = [(world.ranks,), (2, world.ranks // 2), None]
    expected_model, expected_optimizer, _ = start(world)
    step = 0
    with shared_folder() as folder:
        for shape in [*shapes, shapes[0]]:
            model, optimizer, dense = start(world, shape)
            if step:
                with torch.no_grad():
                    model(torch.zeros(1, 1, dtype=torch.int64))
                dense.load_state_dict(te.load(model, folder)["dense"])
            steps, step = range(step, step + 2), step + 2
            found = train(model, optimizer, steps, world.share(8) if shape else slice(None))
            torch.testing.assert_close(found, train(expected_model, expected_optimizer, steps), rtol=1e-4, atol=1e-5)
            model(torch.zeros(1, 1, dtype=torch.int64))  # The root's parameters stay gathered after a forward.
            dist.barrier()
            if shape or world.rank == 0:
                te.save(model, folder, {"dense": dense.state_dict()})
            dist.barrier()


@scenario(["gloo2"])
def a_sharded_tensor_in_one_ranks_extra_is_refused(world):
    model, optimizer, dense = start(world, (2,))
    train(model, optimizer, [0], world.share(8))
    with shared_folder() as folder, pytest.raises(ValueError, match="different sharded tensors"):
        te.save(model, folder, None if world.rank else dense.state_dict())


@scenario(["gloo2"])
def fsdp_shards_a_table_with_no_rule_like_any_layer(world):
    from torch.distributed.fsdp import fully_shard

    stock = Model()
    model = fully_shard(te.convert(copy.deepcopy(stock)), mesh=init_device_mesh("cpu", (2,)))
    found = train(model, torch.optim.SGD(model.parameters(), 0.5), range(2), world.share(8))
    torch.testing.assert_close(found, train(stock, torch.optim.SGD(stock.parameters(), 0.5), range(2)))
    assert te.summary(model).tables["items"]["bytes"] == (19, 18)[world.rank] * 4 * 4


@scenario(["gloo2"])
def torchs_helpers_resume_sharded_tables_beside_fsdp(world):
    first, second = start(world, (2,))[:2], start(world, (2,))[:2]
    train(*first, range(2), world.share(8))
    with shared_folder() as folder:
        test_dcp.resume(first, second, folder)
    found, expected = (train(*one, [2], world.share(8)) for one in (second, first))
    for key in expected:
        close(found[key], expected[key])


@scenario(["gloo2"])
def fsdp_refuses_a_table_that_it_does_not_ignore(world):
    from torch.distributed.fsdp import fully_shard

    for rule in (None, te.Adagrad(0.1)):
        model = te.convert(Model(), rule, sparse=True, **world.placement)
        with pytest.raises(TypeError, match="'items' shards itself.*table_parameters"):
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


@scenario(["gloo2"])
def the_manuals_fsdp_recipe_reaches_stocks_weights(world):
    stock = Model()
    optimizer = torch.optim.Adagrad(stock.parameters(), 0.1)
    batches = [(torch.arange(24) * (2 * step + 5) % 37).view(8, 3) for step in range(3)]
    model = run_recipe("trainers.md", "FSDP2", model=Model(), batches=[ids[world.share(8)] for ids in batches])["model"]
    for ids in batches:
        optimizer.zero_grad()
        stock(ids).backward()
        assert nn.utils.clip_grad_norm_(stock.parameters(), 0.1) > 0.1
        optimizer.step()
    assert type(model.layers[0].weight).__name__ == "DTensor"
    found = {key: whole(value) for key, value in model.state_dict().items()}
    torch.testing.assert_close(found, dict(stock.state_dict()), rtol=1e-4, atol=1e-5)


@scenario(["gloo2"])
def torchs_helpers_broadcast_a_state_dict(world):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    model = start(world, (2,))[0]
    state = {key: value + 1 for key, value in Model().state_dict().items()}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if world.rank else dict(state), options=options)
    torch.testing.assert_close({key: whole(value) for key, value in model.state_dict().items()}, state)


@scenario(["gloo2"])
def torchs_helpers_resume_a_model_under_ddp(world):
    def start_under_ddp():
        model = nn.parallel.DistributedDataParallel(te.convert(Model(), te.Adagrad(0.1), **world.placement))
        return model, te.EmbeddingOptimizer(model, dense=torch.optim.Adam(model.parameters(), 0.05))

    first, second = start_under_ddp(), start_under_ddp()
    train(*first, range(2), world.share(8))
    with shared_folder() as folder:
        test_dcp.resume(first, second, folder)
    torch.testing.assert_close(*(train(*one, [2], world.share(8)) for one in (second, first)), rtol=0, atol=0)
