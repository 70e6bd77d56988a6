import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_make_chaos_names_what_is_missing_before_it_installs_anything(tmp_path):
    for tool in ("unshare", "nsenter", "ip"):
        (tmp_path / tool).touch(0o755)
    command = [shutil.which("make"), "chaos", f"PYTHON={sys.executable}"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env={"PATH": tmp_path}, capture_output=True
    )
    assert done.returncode and not done.stdout
    assert b"with iproute2 (for tc), nftables (for nft)." in done.stderr
