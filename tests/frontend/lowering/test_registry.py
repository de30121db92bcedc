"""The rare families and the other domains are imported only for a model that needs them."""

import subprocess
import sys

LATE_IMPORTS = """
from encircle.frontend.lowering import supported
from encircle.frontend.lowering.engine.registry import LOWERINGS

assert "Conv" in LOWERINGS and "LSTM" not in LOWERINGS
for register in (supported._register_rare_families, supported.register_all):
    before = {op_type: list(forms) for op_type, forms in LOWERINGS.items()}
    register()
    assert len(LOWERINGS) > len(before)
    assert [op_type for op_type in before if LOWERINGS[op_type] != before[op_type]] == []
"""


def test_a_late_import_adds_operators_and_changes_none():
    """Otherwise a node's lowering would depend on the other nodes of its model."""
    result = subprocess.run([sys.executable, "-c", LATE_IMPORTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
