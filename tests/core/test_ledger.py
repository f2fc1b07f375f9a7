from torch_tpu_embed._core.ledger import MAX_BACKWARDS, Ledger
from torch_tpu_embed._core.stack import Contribution, WholeGradient


def test_discarding_a_table_keeps_the_gradients_of_the_others():
    ledger = Ledger()
    ledger.add(Contribution("both", frozenset([0, 1])), 0)
    ledger.add(Contribution("first", frozenset([0])), 1)
    ledger.discard([0])
    assert (ledger.members, ledger.contributions) == ({1}, [Contribution("both", frozenset([1]))])


def test_a_table_keeps_only_the_sum_of_its_whole_gradients():
    ledger = Ledger()
    for member, value in [(0, 1), (1, 10), (0, 2)]:
        ledger.add(Contribution(WholeGradient(value), frozenset([member])), None)
    assert [one.gradient.values for one in ledger.contributions] == [3, 10]


def test_the_limit_counts_backwards_and_not_lookups():
    ledger = Ledger()
    for backward in range(MAX_BACKWARDS):
        ledger.add(Contribution(None, frozenset([0])), backward)
    assert ledger.has_room_for(MAX_BACKWARDS - 1) and not ledger.has_room_for(MAX_BACKWARDS)
    ledger.discard([0])
    assert ledger.has_room_for(MAX_BACKWARDS)
