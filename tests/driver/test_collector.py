import subprocess
import sys

import pytest


@pytest.mark.parametrize("setting", ["", "gc.disable()", "gc.freeze()"])
def test_the_first_use_leaves_the_collector_as_the_caller_set_it(setting):
    state = "print(gc.isenabled(), gc.get_freeze_count() > 1000)"
    program = f"import gc, encircle\n{setting}\n{state}\nencircle.convert\n{state}"
    before, after = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert before == after
