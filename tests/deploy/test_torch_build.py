"""Which build of torch is installed, with mocks of pip and uv."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
(TESTED,) = (each for each in EXTRAS["dev"] if each.startswith("torch"))
# As `python -m pip` it has only what HAS names, and as uv it succeeds.
MOCK = """#!/bin/sh
case "$*" in
*"pip show"*) [ "$HAS" = torch ] ;;
*--target*) while [ "$1" != --target ]; do shift; done; mkdir "$2/bin"; cp "$0" "$2/bin/uv" ;;
*--torch-backend*) echo "uv $*" ;;
*) [ "$HAS" = mirror ] && echo "pip $*" ;;
esac
"""


@pytest.mark.parametrize(
    ("variables", "installer", "ending"),
    [
        ({}, "uv", f"--torch-backend cpu {TESTED}"),
        ({"HAS": "mirror"}, "pip", f"{TESTED}+cpu"),
        ({"TORCH": "cu130"}, "uv", f"--torch-backend cu130 {TESTED}"),
        ({"TORCH": "default"}, "", ""),
        ({"HAS": "torch"}, "", ""),
        ({"PIP_NO_INDEX": "1"}, "", ""),
    ],
)
def test_the_cpu_build_is_taken_unless_another_is_asked_for(tmp_path, variables, installer, ending):
    (python := tmp_path / "python").write_text(MOCK)
    python.chmod(0o755)
    command = ["sh", ROOT / "peer/provision/templates/install-torch.sh", python]
    environment = {"PATH": os.environ["PATH"], **variables}
    said = subprocess.check_output(command, env=environment, text=True).strip()
    assert said.partition(" ")[0] == installer and said.endswith(ending)
