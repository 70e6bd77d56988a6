"""One node of a p2pfl mesh, with FedAvg: `p2pfl_node.py FOLDER NUMBER`.

It has a learner of its own, since p2pfl's Lightning one is slower to start and to train.
"""

import sys
import time
from concurrent import futures

from p2pfl.settings import Settings

# Before its other imports, which read them. Waits are shortened, and timeouts lengthened.
Settings.general.DISABLE_RAY = True
Settings.general.LOG_LEVEL = "WARNING"
Settings.general.GRPC_TIMEOUT = Settings.heartbeat.TIMEOUT = 60
Settings.heartbeat.WAIT_CONVERGENCE = 0.2
Settings.gossip.PERIOD = 0.02
Settings.gossip.MODELS_PERIOD = 0.2
Settings.gossip.EXIT_ON_X_EQUAL_ROUNDS = 1000  # small sites wait long for the large one
Settings.gossip.MODE_EXPECTATION_TIMEOUT = 1  # until a model that came too early is sent again
Settings.ssl.USE_SSL = False
# Its server has two threads, and its handlers call other nodes, so a mesh can deadlock.
_pool = futures.ThreadPoolExecutor
futures.ThreadPoolExecutor = lambda max_workers: _pool(16)

from local_work import Site  # noqa: E402
from p2pfl.learning.dataset.p2pfl_dataset import P2PFLDataset  # noqa: E402
from p2pfl.learning.frameworks.learner import Learner  # noqa: E402
from p2pfl.learning.frameworks.p2pfl_model import P2PFLModel  # noqa: E402
from p2pfl.node import Node  # noqa: E402


class Weights(P2PFLModel):
    def __init__(self, model=None, params=None, **keys):
        super().__init__(model, params, **keys)
        self.set_parameters(params)

    def get_parameters(self):
        return self.model

    def set_parameters(self, params):
        self.model = self.decode_parameters(params)[0] if isinstance(params, bytes) else params

    def build_copy(self, **keys):
        return Weights(**keys)

    def get_framework(self):
        return "pytorch"


class PlainLearner(Learner):
    def __init__(self, site):
        super().__init__()
        self._site = site

    def fit(self):
        model = self.get_model()
        model.set_parameters([each.copy() for each in self._site.train_from(model.model)])
        model.set_contribution([self.addr], self._site.rows)
        return model

    def interrupt_fit(self):
        """The benchmark ends the process instead."""

    def evaluate(self):
        return {}

    def get_framework(self):
        return "pytorch"


def take_part(folder, number):
    site = Site(folder, number)
    addresses = [f"127.0.0.1:{port}" for port in site.job["ports"]]
    model, learner = Weights(params=site.weights()), PlainLearner(site)
    node = Node(model, P2PFLDataset(None), addresses[number], learner)
    node.start()
    for address in addresses[:number]:
        while address not in node.get_neighbors(only_direct=True) and not node.connect(address):
            time.sleep(0.05)
    if number == 0:
        while len(node.get_neighbors(only_direct=True)) < len(addresses) - 1:
            time.sleep(0.05)
        node.set_start_learning(rounds=10**6, epochs=1, trainset_size=len(addresses))
    time.sleep(10**6)


if __name__ == "__main__":
    take_part(sys.argv[1], int(sys.argv[2]))
