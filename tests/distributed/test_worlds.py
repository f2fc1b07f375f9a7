"""Every scenario, in each world where it applies. The default run samples the XLA worlds, which compile slowly."""

import pytest

from tests.distributed import drop_ins, groups, programs, spmd, training, worlds

ANYWHERE = {
    "core": training.CORE,
    "training": training.REST,
    "grid": [training.every_rule_combiner_way_and_reduction],
    "drop_ins": drop_ins.ALL,
}
MESH = ANYWHERE | {"device_ids": drop_ins.ON_XLA, "programs": programs.ALL, "spmd": training.ONE_THREAD + spmd.ALL}
REPLICAS = ANYWHERE | {
    "device_ids": drop_ins.ON_XLA,
    "programs": programs.ANY_XLA,
    "groups": [*groups.ANY_GROUP, groups.xm_optimizer_step, groups.xm_reduce_gradients_and_clip],
}
MESH_SAMPLES = {
    2: [training.hot_id_and_empty_bags, training.mean_of_a_bag_that_spans_shards, *programs.ALL],
    4: [
        training.every_rule,
        training.two_lookups_and_two_backwards_in_a_step,
        drop_ins.host_ids,
        drop_ins.empty_device_ids,
        spmd.dense_head_with_ids_sharded_by_batch,
        spmd.outputs_can_be_changed_in_place,
        spmd.errors_that_are_kept_across_a_sync,
    ],
    8: [training.short_last_batch],
}


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo(ranks):
    everywhere = [scenario for scenarios in ANYWHERE.values() for scenario in scenarios]
    worlds.check(worlds.gloo, ranks, everywhere + training.ONE_THREAD + groups.ANY_GROUP + groups.GLOO)


@pytest.mark.xla
@pytest.mark.parametrize("devices", MESH_SAMPLES)
def test_mesh(devices):
    worlds.check(worlds.mesh, devices, MESH_SAMPLES[devices])


@pytest.mark.xla
def test_replicas():
    sample = [
        training.short_last_batch,
        training.bad_input_on_one_rank_raises_on_all,
        training.infinite_gradient_reaches_only_its_rows,
        groups.xm_optimizer_step,
        groups.tables_with_no_group_refuse_to_drift_apart,
    ]
    worlds.check(worlds.replicas, 4, sample)


@pytest.mark.xla
@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [2, 4, 8])
@pytest.mark.parametrize("part", MESH)
def test_all_on_a_mesh(part, devices):
    worlds.check(worlds.mesh, devices, MESH[part])


@pytest.mark.xla
@pytest.mark.exhaustive
@pytest.mark.parametrize("part", REPLICAS)
def test_all_on_replicas(part):
    worlds.check(worlds.replicas, 4, REPLICAS[part])
