"""`dense_parameters` and `table_parameters`: the two halves of `model.parameters()`."""

from torch import nn

from torch_tpu_embed._tables.weight import stored_tables_in


def table_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The weights of the tables that the library stores: those that are sparse or have a rule.

    Args:
        model: The model.

    Example:
        >>> model = torch.nn.Sequential(te.EmbeddingBag(1000, 16, sparse=True), torch.nn.Linear(16, 1))
        >>> [parameter.shape for parameter in te.table_parameters(model)]
        [torch.Size([1000, 16])]
    """
    return [ref.table.parameter for ref in stored_tables_in(model)]


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that are not among `table_parameters(model)`.

    Args:
        model: The model.

    Example:
        >>> model = torch.nn.Sequential(te.EmbeddingBag(1000, 16, sparse=True), torch.nn.Linear(16, 1))
        >>> [parameter.shape for parameter in te.dense_parameters(model)]
        [torch.Size([1, 16]), torch.Size([1])]
    """
    tables = set(map(id, table_parameters(model)))
    return [parameter for parameter in model.parameters() if id(parameter) not in tables]
