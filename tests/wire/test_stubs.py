import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_committed_stubs_are_what_the_proto_generates(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", *outputs]
    subprocess.run([*protoc, "protos/peer/wire/baygo.proto"], cwd=ROOT, check=True)

    generated = sorted(tmp_path.rglob("*.py*"))
    assert len(generated) == 3
    for path in generated:
        committed = ROOT / path.relative_to(tmp_path)
        assert committed.read_text() == path.read_text(), "run `make stubs`"
