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
from contextlib import contextmanager, suppress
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
    seconds: float  # since the launch, without the pauses
    bytes: int
    cpu_seconds: float
    peak_mib: float  # of the largest process


class Race:
    """Commands that run side by side until the block is left. Their output goes to `log`."""

    def __init__(self, commands, folder, environment):
        self._log, self._readings, self._cpu, self._paused = folder / "log", [], {}, 0.0
        self._started, self._bytes, self._peak = time.time(), loopback_bytes(), 0.0
        with self._log.open("w") as log:
            options = {
                "stdin": subprocess.DEVNULL,
                "stdout": log,
                "stderr": log,
                "process_group": 0,
            }
            options["env"] = os.environ | {"OMP_NUM_THREADS": "1"} | environment
            self._processes = [subprocess.Popen(command, **options) for command in commands]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._signal(signal.SIGKILL)
        for process in self._processes:
            process.wait()

    def run(self, until):
        """Until `until(seconds)`. Returns the last reading, or None if a command has ended."""
        while True:
            # Reading /proc takes CPU from the race, so it is done at every fourth look.
            pids = [each.pid for each in self._processes] * (len(self._readings) % 4 == 0)
            for pid in _families(pids):
                with suppress(OSError, StopIteration):
                    self._cpu[pid], self._peak = _cpu_seconds(pid), max(self._peak, _peak_mib(pid))
            now, sent = time.time(), loopback_bytes() - self._bytes
            seconds = now - self._started - self._paused
            reading = Reading(seconds, sent, sum(self._cpu.values()), self._peak)
            self._readings.append((now, reading))
            if any(statuses := [each.poll() for each in self._processes]):
                raise SystemExit(f"A command failed:\n{self._log.read_text()[-3000:]}")
            if 0 in statuses:
                return None
            if until(seconds):
                return reading
            time.sleep(0.025)

    @contextmanager
    def paused(self):
        """Stops the processes and the clock, so that scoring takes no CPU from them."""
        self._signal(signal.SIGSTOP)
        stopped = time.time()
        yield
        self._paused += time.time() - stopped
        self._signal(signal.SIGCONT)

    def at(self, moment):
        """The first reading after `moment`, which is on the clock of files' times."""
        position = bisect_left(self._readings, moment, key=lambda each: each[0])
        return self._readings[min(position, len(self._readings) - 1)][1]

    def _signal(self, number):
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)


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
