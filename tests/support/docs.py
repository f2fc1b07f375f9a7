"""Runs a recipe of the manual that needs a model, data or several ranks, which the test supplies."""

import re

from tests.support.devices import ROOT


def run_recipe(page, heading, **names):
    """Runs the first `py` block under a heading, and returns its variables."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1]
    exec(re.search(r"^```py\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[1], names)
    return names
