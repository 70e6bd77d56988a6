"""Flower in its gRPC mode, with FedAvg: `flower_node.py FOLDER server|NUMBER`."""

import json
import sys
from pathlib import Path

import flwr


def serve(job):
    sites = job["sites"]
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0, min_fit_clients=sites, min_available_clients=sites
    )
    flwr.server.start_server(
        server_address=f"127.0.0.1:{job['ports'][0]}",
        config=flwr.server.ServerConfig(num_rounds=10**6),
        strategy=strategy,
    )


def take_part(folder, number):
    from local_work import Site  # the server needs no torch

    site = Site(folder, number)

    class Client(flwr.client.NumPyClient):
        def get_parameters(self, config):
            return site.weights()

        def fit(self, parameters, config):
            return site.train_from(parameters), site.rows, {}

    flwr.client.start_client(
        server_address=f"127.0.0.1:{site.job['ports'][0]}",
        client=Client().to_client(),
        insecure=True,
    )


if __name__ == "__main__":
    folder, role = sys.argv[1:]
    if role == "server":
        serve(json.loads((Path(folder) / "job.json").read_text()))
    else:
        take_part(folder, int(role))
