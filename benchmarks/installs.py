"""Installs the last commit as users do, each time into a new environment, and runs the demo.

python -m benchmarks.installs
"""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from benchmarks.commands import print_header, print_row

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
# Raspberry Pi OS 12 has glibc 2.36 and Python 3.11; release 13 has Python 3.13.
ARM = [
    f"--platform=manylinux{tag}_aarch64" for tag in ("2014", *(f"_2_{n}" for n in range(17, 37)))
]


def run(folder: Path, *command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, cwd=folder, check=True, capture_output=True, text=True).stdout


def install(folder: Path, *requirements: object) -> str:
    home = Path(tempfile.mkdtemp(dir=folder))
    run(home, sys.executable, "-m", "venv", "--without-pip", "venv")
    run(home, *PIP, "--python", "venv/bin/python", "install", "--no-compile", *requirements)
    baygo = home / "venv/bin/baygo"
    demo = json.loads(run(home, baygo, "demo", "--json"))
    (home / "table.csv").write_text("x,y\n" + "".join(f"{n},{n % 3 == 0}\n" for n in range(60)))
    table = json.loads(run(home, baygo, "run", "table.csv", "--target=y", "--agents=2", "--json"))
    run(home, baygo, "init", "network", "demo", "--agents=2")
    for kind in ("compose", "systemd", "kubernetes"):
        run(home, baygo, "deploy", kind, "network")
    ran = f"demo of {len(demo['agents'])} agents complete: {demo['complete']}"
    return f"{ran}; a table complete: {table['complete']}; deploy writes all three kinds"


def resolve_for_arm(folder: Path, wheel: Path, python: str) -> str:
    options = ["--dry-run", "--only-binary=:all:", "--target=unused", "--report=-", *ARM]
    report = json.loads(run(folder, *PIP, "install", *options, "--python-version", python, wheel))
    files = [each["download_info"]["url"] for each in report["install"]]
    return f"{len(files)} wheels, of which {sum('aarch64' in each for each in files)} are compiled"


def main(folder: Path) -> bool:
    run(folder, "git", "clone", ROOT, "clone")
    run(folder, *PIP, "wheel", "--no-deps", "./clone")
    [wheel] = folder.glob("*.whl")
    needed = tomllib.loads((folder / "clone/pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [re.sub(r">=([\d.]+).*", r"==\1", each) for each in needed]
    checks = {
        "The wheel": lambda: install(folder, wheel),
        "A git URL": lambda: install(folder, f"git+{folder.as_uri()}/clone"),
        "The lowest versions allowed": lambda: install(folder, wheel, *lowest),
        "aarch64, Python 3.11": lambda: resolve_for_arm(folder, wheel, "3.11"),
        "aarch64, Python 3.13": lambda: resolve_for_arm(folder, wheel, "3.13"),
    }
    passed = True
    print_header("Install", "Result")
    for name, check in checks.items():
        try:
            print_row(name, check())
        except subprocess.CalledProcessError as error:
            print_row(name, "FAILED")
            print(error.cmd, error.stderr[-3000:], file=sys.stderr)
            passed = False
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
