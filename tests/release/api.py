"""Describes the exported names and the package's commands.

`python -m tests.release.api` writes the description to `api.json`. The stored one comes from a checkout of the
release, made as `programs.py` says. Never rewrite it from later code: what was released must stay.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import runpy
from pathlib import Path
from unittest import mock

STORED = Path(__file__).with_name("api.json")
PACKAGES = ("torch_tpu_embed", "xla_utils")
PRIVATE_CONSTRUCTORS = ("torch_tpu_embed.Batch", "xla_utils.Exported")


def resolve(path):
    package, *names = path.split(".")
    value = importlib.import_module(package)
    for name in names:
        value = getattr(value, name)
    return value


def parameters_of(function):
    """Each parameter as "name KIND", or with a default as "name KIND repr"."""
    return [
        f"{one.name} {one.kind.name}" + ("" if one.default is one.empty else f" {one.default!r}")
        for one in inspect.signature(function).parameters.values()
    ]


def _is_ours(cls):
    return cls.__module__.split(".")[0] in PACKAGES


def _describe_class(path, cls, api):
    """An instance has the methods of its class, but no constructor."""
    for name in sorted({name for base in cls.__mro__ if _is_ours(base) for name in vars(base)}):
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(getattr(cls, name), property):
            api["properties"].append(f"{path}.{name}")
        elif inspect.isroutine(getattr(cls, name)):
            api["signatures"][f"{path}.{name}"] = parameters_of(resolve(f"{path}.{name}"))


def describe_names():
    api = {"exports": {}, "signatures": {}, "properties": [], "fields": {}, "bases": {}}
    for package in PACKAGES:
        api["exports"][package] = sorted(resolve(package).__all__)
        for path in (f"{package}.{name}" for name in api["exports"][package]):
            value = resolve(path)
            if inspect.isfunction(value):
                api["signatures"][path] = parameters_of(value)
                continue
            _describe_class(path, value if inspect.isclass(value) else type(value), api)
            if not inspect.isclass(value):
                continue
            if path not in PRIVATE_CONSTRUCTORS and not issubclass(value, Exception):
                api["signatures"][path] = parameters_of(value)
            if dataclasses.is_dataclass(value):
                api["fields"][path] = [field.name for field in dataclasses.fields(value)]
            if bases := [base for base in value.__mro__[:-1] if not _is_ours(base)]:
                api["bases"][path] = [base.__name__ for base in bases]
    return api


def commands():
    usage = io.StringIO()
    with mock.patch("sys.argv", ["", "--help"]), contextlib.redirect_stdout(usage), contextlib.suppress(SystemExit):
        runpy.run_module("torch_tpu_embed", run_name="__main__")
    return re.search(r"\{(.*?)\}", usage.getvalue())[1].split(",")


if __name__ == "__main__":
    STORED.write_text(json.dumps(describe_names() | {"commands": commands()}, indent=1) + "\n")
