"""The TensorFlow way: enqueue, dequeue, apply_gradients."""

import pytest
import torch

import torch_tpu_embed as te
from tests.support import small
from tests.support.small import flat

ONE = torch.ones(1, 1)


def test_gradient_arguments_are_checked_before_the_order_of_calls():
    embedding = te.TPUEmbedding((te.FeatureConfig(small.table()),) * 3, small.SGD)
    embedding.build(64)
    with pytest.raises(ValueError, match="found non-tensor type"):
        embedding.apply_gradients((1, 2, 3))
    with pytest.raises(TypeError, match="The two structures don't have the same nested structure."):
        embedding.apply_gradients([1, 2, 3])
    with pytest.raises(RuntimeError, match="no batch to answer"):
        embedding.apply_gradients((ONE,) * 3)


def test_batches_are_answered_in_order_and_see_earlier_updates(device):
    embedding = small.embedding(device)
    for row, training in [(0, True), (5, False), (1, True), (0, True)]:
        embedding.enqueue(torch.tensor([row]), training=training)
    outputs = [embedding.dequeue() for _ in range(3)]
    assert [(output.is_leaf, output.requires_grad) for output in outputs] == [(True, True), (True, False), (True, True)]
    embedding.apply_gradients(ONE.to(device))
    assert flat(embedding.dequeue()) == [0.9]
    embedding.apply_gradients(2 * ONE.to(device))
    assert small.weights(embedding) == [0.9, 1.8, 3, 4, 5, 6]


def test_a_refused_gradient_leaves_the_batch_to_answer():
    embedding = small.embedding()
    embedding.enqueue(torch.tensor([1]))
    embedding.dequeue()
    with pytest.raises(ValueError, match=r"Found gradient of shape \[1\]"):
        embedding.apply_gradients(torch.ones(1))
    with pytest.raises(ValueError, match="floating point"):
        embedding.apply_gradients(ONE.long())
    embedding.apply_gradients(ONE)
    assert small.weights(embedding) == [1, 1.9, 3, 4, 5, 6]


def test_none_steps_with_zeros(device):
    embedding = small.embedding(device, te.SGD(0.1, weight_decay_factor=0.5))
    embedding.enqueue(torch.tensor([1]))
    embedding.dequeue()
    with pytest.warns(UserWarning, match="No gradient"):
        embedding.apply_gradients(None)
    assert small.weights(embedding) == [1, 1, 3, 4, 5, 6]


def test_the_two_ways_do_not_mix_within_a_step():
    embedding = small.embedding()
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding.enqueue(torch.tensor([1]))
    embedding.dequeue()
    embedding(torch.tensor([2])).sum().backward()
    with pytest.raises(RuntimeError, match="pending"):
        embedding.apply_gradients(ONE)
    optimizer.step()
    embedding.apply_gradients(ONE)
    assert small.weights(embedding) == [1, 1.9, 2.9, 4, 5, 6]


def test_a_table_with_no_rule_asks_for_one():
    with pytest.raises(ValueError, match="needs an update rule"):
        small.embedding(rule=None).apply_gradients(ONE)


@pytest.mark.parametrize("dequeues", [False, True])
def test_the_queue_is_bounded(dequeues):
    embedding = small.embedding()
    with pytest.raises(RuntimeError, match="256.*limit"):
        for _ in range(257):
            embedding.enqueue(torch.tensor([1]))
            if dequeues:
                embedding.dequeue()


def test_a_batch_from_before_a_move_does_not_block_later_ones():
    embedding = small.embedding()
    for _ in range(2):
        embedding.bfloat16().float().enqueue(torch.tensor([1]))
        embedding.dequeue()
    with pytest.raises(RuntimeError, match="moved"):
        embedding.apply_gradients(ONE)
    embedding.apply_gradients(ONE)
    assert small.weights(embedding) == [1, 1.9, 3, 4, 5, 6]
