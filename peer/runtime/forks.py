"""The process that agents are forked from."""

import multiprocessing
import signal
from multiprocessing import forkserver

from peer.assembly.catalogue import family_name
from peer.config.network import Network
from peer.limits import raise_descriptor_limit, require_address_space

MOST_PROCESSES = 500
# In the launcher: the agent's pipe, and two that `multiprocessing` keeps for each process.
DESCRIPTORS_AN_AGENT = 3
_LEAST_MEGABYTES = 256
_NEURAL = ("training", "predictive", "variational", "device", "point.descent")


def warm_up(network: Network) -> None:
    """Starts the fork server, which makes the slow imports once while the data is being read.

    It is a fresh interpreter that never starts gRPC: a child forked after that would hang.
    """
    # With less, the server would fail in its imports, where nothing can catch the traceback.
    require_address_space(_LEAST_MEGABYTES, "each process of a run")
    # The server keeps the limit that it starts with, and the number of agents is not known yet.
    raise_descriptor_limit(DESCRIPTORS_AN_AGENT * MOST_PROCESSES)
    modules = ["peer.runtime.launched", family_name(network)]
    if network.is_neural:
        modules += [f"peer.models.neural.{name}" for name in _NEURAL]
    multiprocessing.set_forkserver_preload(modules)
    # Ctrl-C reaches the whole process group. Its members inherit this, and leave it to us.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)
