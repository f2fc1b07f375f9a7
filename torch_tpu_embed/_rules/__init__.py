"""Update rules. Each is a pure function of rows, slots and gradient, which every device shares."""

from torch_tpu_embed._rules.base import WEIGHT, Formula, Rule, Slot
from torch_tpu_embed._rules.builtin import FTRL, SGD, Adagrad, AdagradMomentum, Adam, BiasCorrection, RowwiseAdagrad
from torch_tpu_embed._rules.custom import CustomRule

__all__ = [
    "FTRL",
    "SGD",
    "WEIGHT",
    "Adagrad",
    "AdagradMomentum",
    "Adam",
    "BiasCorrection",
    "CustomRule",
    "Formula",
    "RowwiseAdagrad",
    "Rule",
    "Slot",
    "check_rule",
]

RULES = (SGD, Adagrad, RowwiseAdagrad, AdagradMomentum, Adam, FTRL, CustomRule)


def check_rule(rule: object) -> None:
    """Accepts None or one of the rules."""
    if rule is not None and not isinstance(rule, RULES):
        names = ", ".join(known.__name__ for known in RULES)
        raise ValueError(
            f"{rule if isinstance(rule, type) else type(rule)} is an unsupported optimizer class. "
            f"Pass an instance of one of torch_tpu_embed's {names}."
        )
