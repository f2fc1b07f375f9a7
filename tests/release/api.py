"""Describes the exported names, the scripts' flags and the commands.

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
import sys
from pathlib import Path
from unittest import mock

from tests.support.devices import ROOT, run_child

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


def describe_command_lines(scripts):
    """The flags of each named script, and the package's commands. absl's flags are global, so a child reads them."""
    return json.loads(run_child(_print_command_lines, list(scripts)).splitlines()[-1])


def _print_command_lines(scripts):
    sys.path.insert(0, str(ROOT / "scripts"))
    print(json.dumps({"flags": {script: _flags_of(script) for script in scripts}, "commands": _commands()}))


def _flags_of(script):
    from absl import flags
    from absl.testing import flagsaver

    with flagsaver.flagsaver():
        runpy.run_path(str(ROOT / "scripts" / script), run_name=script)
        folder = str(ROOT / "scripts")
        own = [name for name, module in sys.modules.items() if str(vars(module).get("__file__")).startswith(folder)]
        found = {
            flag.name: {
                "type": flag.flag_type(),
                "default": flag.default,
                "choices": list(getattr(flag.parser, "enum_values", [])),
            }
            for module in (script, *own)
            for flag in flags.FLAGS.get_flags_for_module(module)
        }
    for name in own:  # The next script defines the flags that it shares again.
        del sys.modules[name]
    return found


def _commands():
    usage = io.StringIO()
    with mock.patch("sys.argv", ["", "--help"]), contextlib.redirect_stdout(usage), contextlib.suppress(SystemExit):
        runpy.run_module("torch_tpu_embed", run_name="__main__")
    return re.search(r"\{(.*?)\}", usage.getvalue())[1].split(",")


if __name__ == "__main__":
    names = sorted(path.name for path in (ROOT / "scripts").glob("*.py"))
    STORED.write_text(json.dumps(describe_names() | describe_command_lines(names), indent=1) + "\n")
