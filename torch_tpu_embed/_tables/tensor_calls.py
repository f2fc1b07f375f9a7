"""Sorts the calls that reach the library's tensor subclasses by what they need to know."""

from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read no values, and write none.
_METADATA = names(
    """size dim ndimension numel nelement stride storage_offset is_contiguous element_size is_floating_point is_complex
    is_signed is_conj is_neg is_shared is_pinned is_inference is_same_size get_device has_names data_ptr untyped_storage
    result_type requires_grad_ detach_ retain_grad share_memory_ record_stream _is_view _is_functional_tensor
    _has_compatible_shallow_copy_type __len__ __hash__ __dir__ __set__ __delete__
    empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones new_full new_tensor"""
)
_VALUE_PROPERTIES = names("T mT H mH real imag")


def name_of(func: Any) -> str:
    """The name of a function or a method, or for the getter of a property that gives values, the property's."""
    name = getattr(func, "__name__", "")
    if name == "__get__" and (attribute := getattr(func.__self__, "__name__", "")) in _VALUE_PROPERTIES:
        return attribute
    return name


def is_metadata(name: str) -> bool:
    return name in _METADATA or name == "__get__"


def arguments_of_type(kind: type[T] | tuple[type[T], ...], args: Any, kwargs: dict[str, Any]) -> Iterator[T]:
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, list | tuple):
            yield from arguments_of_type(kind, argument, {})
        elif isinstance(argument, kind):
            yield argument
