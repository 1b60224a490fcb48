import re

import pytest

from support.bundles import FOREIGN, require_tools
from support.project import run_python


@pytest.mark.slow
def test_the_emulated_core_reads_the_digit():
    require_tools("make", *FOREIGN["cortex"])
    printed = run_python("tutorials/run_on_cortex_m.py")
    assert re.search(r"flash: [\d,]+ bytes\nRAM: [\d,]+ bytes.*\n\d+ instructions\n", printed)
    assert re.search(r"reads a (\d); the picture is of a \1\.", printed)
