"""The process that agents are forked from."""

import multiprocessing
import signal
from multiprocessing import forkserver

from peer.catalogue import MODELS, PROVISIONAL_MODEL, algorithm_class, model_class
from peer.limits import raise_descriptor_limit, require_address_space
from peer.study.settings import Settings

MOST_PROCESSES = 500
# In the launcher: the agent's pipe, and two that `multiprocessing` keeps for each process.
DESCRIPTORS_AN_AGENT = 3
_LEAST_MEGABYTES = 256
_NEURAL = ("training", "predictive", "variational", "device", "point.descent")
# What an agent would otherwise import by itself, on first use.
_LAZY = ("safetensors.numpy", "encodings.idna", "multiprocessing.popen_forkserver")


def warm_up(settings: Settings) -> None:
    """Starts the fork server, which makes the slow imports once while the data is being read.

    It is a fresh interpreter that never starts gRPC: a child forked after that would hang.
    """
    # With less, the server would fail in its imports, where nothing can catch the traceback.
    require_address_space(_LEAST_MEGABYTES, "each process of a run")
    # The server keeps the limit that it starts with, and the number of agents is not known yet.
    raise_descriptor_limit(DESCRIPTORS_AN_AGENT * MOST_PROCESSES)
    learning = settings.learning
    model = model_class(learning.model or PROVISIONAL_MODEL)
    modules = [each.__module__ for each in (model, algorithm_class(learning.algorithm))]
    modules += ["peer.runtime.launched", *_LAZY]
    if model.needs_torch:
        modules += [f"peer.models.neural.{name}" for name in _NEURAL]
        modules += [model_class(name).__module__ for name in MODELS]  # for their options
    else:
        modules.append("peer.models.site_effects.records")
    has_real_sites = len(settings.sites.data) != 1 or settings.schema.site
    if has_real_sites and "site_effects" in model.model_fields:
        modules.append("scipy.special")  # for the test of whether they differ
    multiprocessing.set_forkserver_preload(["peer.runtime.fork_server", *modules])
    # Ctrl-C reaches the whole process group. Its members inherit this, and leave it to us.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)
