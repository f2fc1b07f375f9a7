"""Makes the scripts' packages importable, as `python scripts/train_dlrm.py` does, in child processes too."""

import sys

from tests.support.devices import ROOT

sys.path.insert(0, str(ROOT / "scripts"))
