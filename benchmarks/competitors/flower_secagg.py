"""Newton steps under Flower's SecAgg+: `flower_secagg.py FOLDER SITES FEATURES ROUNDS`.

Its workflow and its clients' mod run in one process, and messages are function calls. The time is
therefore a lower bound on a deployment's.
"""

import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.task_identity import TaskIdentity
from newton import expansion

FOLDER, (SITES, FEATURES, ROUNDS) = sys.argv[1], map(int, sys.argv[2:])


class Site(NumPyClient):
    def __init__(self, number):
        self.number = number

    def fit(self, parameters, config):
        # Means, since SecAgg+ clips each number to [-8, 8] and weighs it by the rows.
        rows, gradient, information = expansion(FOLDER, self.number, parameters[0])
        return [gradient / rows, information / rows], rows, {}


class Newton(FedAvg):
    point = np.zeros(FEATURES + 1)

    def aggregate_fit(self, server_round, results, failures):
        mean, _ = super().aggregate_fit(server_round, results, failures)
        gradient, information = parameters_to_ndarrays(mean)
        self.point = self.point + np.linalg.solve(information, gradient)
        return ndarrays_to_parameters([self.point]), {}


class Calls:
    """Stands in for Flower's `Grid`."""

    run = SimpleNamespace(run_id=1)

    def __init__(self):
        self.app = ClientApp(
            lambda context: Site(context.node_id - 2).to_client(), [secaggplus_mod]
        )
        self.contexts = {
            node: Context(1, node, {}, RecordDict(), {}) for node in range(2, SITES + 2)
        }

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout=None):
        sent = map(deepcopy, messages)  # they share their content, which a client changes
        return [self.app(each, self.contexts[each.metadata.dst_node_id]) for each in sent]


if __name__ == "__main__":
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    strategy = Newton(
        fraction_evaluate=0,
        min_fit_clients=SITES,
        min_available_clients=SITES,
        initial_parameters=ndarrays_to_parameters([Newton.point]),
    )
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(ROUNDS), strategy)
    secagg = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.75)
    DefaultWorkflow(fit_workflow=secagg)(Calls(), context)
    np.savetxt(Path(FOLDER, "coefficients.txt"), strategy.point)
