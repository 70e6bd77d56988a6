"""Runs a system's processes, and reads bytes, CPU time and memory from the kernel (Linux)."""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_INSIDE = "BAYGO_BENCH_NAMESPACE"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def isolate(module):
    """Starts `module` again in a network of its own, whose loopback carries nothing else."""
    if _INSIDE in os.environ:
        with socket.socket() as probe:
            fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        return
    unshare = ["unshare", "--map-root-user", "--net"]
    with suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*unshare, "true"], check=True, capture_output=True)
        command = [*unshare, sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe(command[0], command, {**os.environ, _INSIDE: "1"})
    print("No network namespace: bytes include any other loopback traffic.", file=sys.stderr)


def loopback_bytes():
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


@dataclass(frozen=True)
class Reading:
    seconds: float
    bytes: int
    cpu_seconds: float


@dataclass(frozen=True)
class Trace:
    started: float  # on the clock of files' times
    readings: list[Reading]
    peak_mib: float  # of the largest process

    def at(self, moment):
        """With the counters of the first reading after `moment`."""
        seconds = moment - self.started
        position = bisect_left(self.readings, seconds, key=lambda reading: reading.seconds)
        later = self.readings[min(position, len(self.readings) - 1)]
        return Reading(seconds, later.bytes, later.cpu_seconds)


def watch(commands, folder, enough, environment=(), patience=600):
    """Runs the commands side by side until `enough()` or one of them ends. Output goes to `log`."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **dict(environment)}
    readings, cpu, peak = [], {}, 0.0
    with open(folder / "log", "w") as log:
        options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
        started, before = time.time(), loopback_bytes()
        processes = [subprocess.Popen(command, cwd=folder, **options) for command in commands]
        try:
            while True:
                done = enough() or any(each.poll() is not None for each in processes)
                for pid in _families([each.pid for each in processes]):
                    with suppress(OSError, StopIteration):
                        cpu[pid], peak = _cpu_seconds(pid), max(peak, _peak_mib(pid))
                seconds = time.time() - started
                readings.append(Reading(seconds, loopback_bytes() - before, sum(cpu.values())))
                if done or seconds > patience:
                    break
                time.sleep(0.025)
            if any(each.poll() for each in processes):
                raise SystemExit(f"{commands[0]} failed:\n{(folder / 'log').read_text()[-3000:]}")
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return Trace(started, readings, peak)


def _families(pids):
    for pid in pids:
        yield pid
        with suppress(OSError):
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            yield from _families(map(int, children))


def _cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _peak_mib(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024
