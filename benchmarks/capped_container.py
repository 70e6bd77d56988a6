"""The Compose demo with one agent held to 192 MiB and a quarter of a CPU. It needs Docker.

python -m benchmarks.capped_container [SECONDS]
"""

import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.commands import measure, print_header, print_row
from tests.deploy.engine.stack import by_agent, eventually, running

DEMO = Path(__file__).parents[1] / "deploy/demo.toml"
AGENT = "a1"
CAPS = {"mem_limit": "192m", "memswap_limit": "192m", "cpus": 0.25}
# The limits as the kernel holds them, under either version of control groups.
LIMITS = (
    "cd /sys/fs/cgroup; cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us "
    "cpu/cpu.cfs_period_us 2>/dev/null; true"
)


def observe(folder: Path, seconds: int) -> dict[str, str]:
    (folder / "docker-compose.override.yml").write_text(yaml.safe_dump({"services": {AGENT: CAPS}}))
    with running(folder) as stack:
        eventually(lambda: by_agent("baygo_missing_members").get(AGENT) == 0, 300)
        time.sleep(seconds)

        def over(function: str, series: str, window: str = f"[{seconds}s]") -> float:
            return by_agent(f"{function}({series}{window})")[AGENT]

        memory, minute = "process_resident_memory_bytes", f"[60s] offset {seconds - 60}s"
        found = {
            "Kernel's limits (bytes, quota, period)": stack.inside(AGENT, "sh", "-c", LIMITS),
            "Scrapes answered": f"{over('avg_over_time', 'up'):.1%}",
            "Rounds": f"{over('increase', 'baygo_rounds_total'):.0f}",
            "CPU used": f"{over('rate', 'process_cpu_seconds_total'):.1%} of one",
            "Resident, first minute": f"{over('max_over_time', memory, minute) / 2**20:.0f} MiB",
            "Resident, last minute": f"{over('max_over_time', memory, '[60s]') / 2**20:.0f} MiB",
            "Resident, peak": stack.inside(AGENT, "grep", "VmHWM", "/proc/1/status").split(":")[1],
        }
        stack.set_feed(flowing=False)
        state = stack.inspect(AGENT)
        return found | {
            "Restarts": str(state["RestartCount"]),
            "Killed for memory": str(state["State"]["OOMKilled"]),
            "Health": state["State"]["Health"]["Status"],
            "All agree once the feed pauses": str(eventually(lambda: stack.status()["complete"])),
        }


if __name__ == "__main__":
    duration = int(sys.argv[1]) if sys.argv[1:] else 600
    with tempfile.TemporaryDirectory() as scratch:
        measure("deploy", "compose", DEMO, "--out", scratch)
        results = observe(Path(scratch), duration)
    print_header(f"{AGENT}, for {duration} s", "")
    for name, result in results.items():
        print_row(name, " ".join(result.split()))
