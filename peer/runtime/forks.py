"""The process that agents are forked from."""

import multiprocessing
import signal
from multiprocessing import forkserver

from peer.assembly.catalogue import family_name, family_of
from peer.config.network import Network


def warm_up(network: Network) -> None:
    """Starts the fork server, which makes the slow imports once while the data is being read.

    It is a fresh interpreter that never starts gRPC: a child forked after that would hang.
    """
    modules = ["peer.runtime.process", family_name(network), *family_of(network).PRELOAD]
    if network.is_neural:
        # Also for the algorithms whose family has small models, and so preloads no torch.
        modules += ["peer.models.neural.training", "peer.models.neural.heterogeneous_descent"]
    multiprocessing.set_forkserver_preload(modules)
    # Ctrl-C reaches the whole process group. Its members inherit this, and leave it to us.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)
