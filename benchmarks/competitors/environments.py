"""Each competitor's own virtual environment, made when it is first needed."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TORCH = "torch==2.13.0"

REQUIREMENTS = {
    "flower": [TORCH, "flwr==1.42.0", "zstandard"],
    "nvflare": ["nvflare==2.9.0"],
}


def python_of(name):
    folder, wanted = ROOT / ".venvs" / name, REQUIREMENTS[name]
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        print(f"Installing {name} in {folder}", file=sys.stderr)
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text("\n".join(wanted))
    return str(python)
