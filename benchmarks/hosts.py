"""Test hosts: network namespaces on a bridge, inside a namespace that reaches nothing else.

Run as a program, with any Python 3, it says what this machine lacks for them.
"""

import os
import shutil
import subprocess
import sys
import time

_INSIDE = "BAYGO_TEST_HOSTS"
# Reserved for documentation. The observer is .1, and no fault touches its own traffic.
_PREFIX = "192.0.2."
_TOOLS = {"util-linux": ("unshare", "nsenter"), "iproute2": ("ip", "tc"), "nftables": ("nft",)}


def require_tools():
    lacking = [
        f"{package} (for {' and '.join(absent)})"
        for package, tools in _TOOLS.items()
        if (absent := [tool for tool in tools if not shutil.which(tool)])
    ]
    if lacking:
        sys.exit(
            f"The test hosts need Linux with {', '.join(lacking)}. Install what is missing, or put "
            "its folder, often /usr/sbin, on the PATH."
        )


def isolate(module):
    """Runs this program again in namespaces of its own, which go when it ends."""
    if _INSIDE in os.environ:
        return
    require_tools()
    unshare = ["unshare", "--net", "--mount", *["--map-root-user"] * (os.getuid() != 0)]
    command = [*unshare, sys.executable, "-m", module, *sys.argv[1:]]
    os.execvpe("unshare", command, {**os.environ, _INSIDE: "1"})


def _run(command, *prefix):
    return subprocess.run(
        [*prefix, "sh", "-ec", command], check=True, stdout=subprocess.PIPE
    ).stdout


class Hosts:
    def __init__(self, names):
        assert _INSIDE in os.environ, "call isolate first"
        self.addresses = {name: f"{_PREFIX}{10 + number}" for number, name in enumerate(names)}
        self._holders = {}

    def __enter__(self):
        _run(
            "ip link set lo up; ip link add name hub type bridge;"
            f"ip address add {_PREFIX}1/24 dev hub; ip link set hub up"
        )
        for name, address in self.addresses.items():
            # It ends when its input does, so also if this program is killed.
            holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
            self._holders[name] = holder
            while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                time.sleep(0.01)
            _run(
                f"ip link add name to-{name} type veth peer name eth0 netns {holder.pid};"
                f"ip link set to-{name} master hub up"
            )
            # Without gso_max_segs, what is lost would be bundles of packets.
            self._at(
                name,
                f"ip link set lo up; ip address add {address}/24 dev eth0;"
                "ip link set eth0 gso_max_segs 1 up; nft 'add table ip faults;"
                "add chain ip faults loss { type filter hook input priority 0; };"
                "add chain ip faults cut { type filter hook input priority 1; }'",
            )
        return self

    def __exit__(self, *exception):
        for name, holder in self._holders.items():
            _run(f"ip link delete to-{name}")
            holder.communicate()
        _run("ip link delete hub")

    def prefix(self, name):
        return ["nsenter", f"--net=/proc/{self._holders[name].pid}/ns/net"]

    def lose(self, percent):
        """Of the packets between any two hosts, in each direction."""
        for name in self.addresses:
            rule = f"ip saddr {self._set(self.addresses)} numgen random mod 100 < {percent}"
            self._at(name, f"nft 'add rule ip faults loss {rule} counter drop'")

    def lost(self):
        listings = (self._at(name, "nft list chain ip faults loss") for name in self.addresses)
        return sum(int(listing.partition(b"packets ")[2].split()[0]) for listing in listings)

    def partition(self, side):
        """Silently, between `side` and the rest. An empty side heals."""
        for name in self.addresses:
            self._at(name, "nft flush chain ip faults cut")
            if others := [other for other in self.addresses if (other in side) != (name in side)]:
                self._at(name, f"nft 'add rule ip faults cut ip saddr {self._set(others)} drop'")

    def throttle(self, name, rate):
        """Both directions of that host's link. None lifts the limit."""
        how = f"add dev {{}} root tbf rate {rate} burst 8k latency 400ms"
        how = how if rate else "delete dev {} root"
        _run("tc qdisc " + how.format(f"to-{name}"))
        self._at(name, "tc qdisc " + how.format("eth0"))

    def _at(self, name, command):
        return _run(command, *self.prefix(name))

    def _set(self, names):
        return "{ " + ", ".join(self.addresses[name] for name in names) + " }"


if __name__ == "__main__":
    require_tools()
