"""Flower's strategy and clients in one process, without gRPC: `flower_trial.py FOLDER`.

For each job on its input, a line of JSON, it prints the test accuracy as training goes on.
"""

import json
import sys

import numpy as np
import torch
from flower_node import Client, strategy_of
from flwr.common import FitIns, parameters_to_ndarrays
from local_work import Site


def trial(folder, job):
    """Ends after `rounds`, or at `accuracy`. Scores every `every`th round."""
    images, labels = (torch.from_numpy(np.load(f"{folder}/{x}-test.npy")) for x in _PARTS)
    sites = [Site(folder, number, job) for number in range(job["sites"])]
    clients, strategy = [Client(site, job).to_client() for site in sites], strategy_of(job)
    parameters, listener, found = strategy.initialize_parameters(None), Client(sites[0], job), []
    for number in range(1, job["rounds"] + 1):
        results = [(None, client.fit(FitIns(parameters, {}))) for client in clients]
        parameters, _ = strategy.aggregate_fit(number, results, [])
        listener.receive(parameters_to_ndarrays(parameters))
        if (job["rounds"] - number) % job["every"] == 0:
            sites[0].hold(listener.held)
            with torch.no_grad():
                right = sites[0].outputs(images.flatten(1)).argmax(1) == labels
            found.append((number, float(right.float().mean())))
            if found[-1][1] >= job["accuracy"]:
                break
    return found


_PARTS = "images", "labels"

if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(trial(sys.argv[1], json.loads(line))), flush=True)
