"""Flower in its gRPC mode, with a strategy of its own: `flower_node.py FOLDER server|NUMBER`."""

import json
import os
import sys
from pathlib import Path

import flwr
import numpy as np
import zstandard
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedOpt


class Quantiser:
    """Rounds to `bits`, with error feedback, and entropy-codes as BayGO does."""

    _FAST = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)

    def __init__(self, bits):
        self._largest, self._error = 2 ** (bits - 1) - 1, np.float32(0)
        self._compressor = zstandard.ZstdCompressor(compression_params=self._FAST)

    def pack(self, update):
        update = update + self._error
        step = np.float32(max(update.max(), -update.min(), 1e-30) / self._largest)
        codes = np.rint(update / step)
        self._error = update - codes * step
        packed = self._compressor.compress(codes.astype(np.int8).data)
        return [np.frombuffer(packed, np.uint8), np.array(step)]


def unpack(packed, step):
    return np.frombuffer(zstandard.decompress(packed.data), np.int8) * step


def strategy_of(job):
    """With `bits`, only changes travel, quantised in both directions."""
    start, sites = np.zeros(job["size"], np.float32), job["sites"]

    class Strategy(getattr(flwr.server.strategy, job["strategy"])):
        held = start  # the clients' copy differs by one rounding error
        quantiser = job["bits"] and Quantiser(job["bits"])

        def initialize_parameters(self, client_manager):
            return ndarrays_to_parameters([])

        def aggregate_fit(self, server_round, results, failures):
            for _, result in results if self.quantiser else ():
                update = unpack(*parameters_to_ndarrays(result.parameters))
                result.parameters = ndarrays_to_parameters([self.held + update])
            if isinstance(self, FedOpt):  # its own step decays as the clients' does
                passes = (server_round - 1) * job["passes"]
                self.eta = job["server"]["eta"] / (1 + passes / job["decay"])
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            if not self.quantiser and not isinstance(self, FedOpt):  # which may give float64
                return parameters, metrics
            new = parameters_to_ndarrays(parameters)[0].astype(np.float32, copy=False)
            if not self.quantiser:
                return ndarrays_to_parameters([new]), metrics
            change, self.held = new - self.held, new
            return ndarrays_to_parameters(self.quantiser.pack(change)), metrics

    return Strategy(
        fraction_evaluate=0,
        min_fit_clients=sites,
        min_available_clients=sites,
        initial_parameters=ndarrays_to_parameters([start]),
        **job["server"],
    )


class Client(flwr.client.NumPyClient):
    def __init__(self, site, job, keep=lambda displacement: None):
        self._site, self._keep = site, keep
        self._quantiser = job["bits"] and Quantiser(job["bits"])
        self.held = np.zeros(job["size"], np.float32)

    def receive(self, parameters):
        if parameters:
            self.held = self.held + unpack(*parameters) if self._quantiser else parameters[0]

    def fit(self, parameters, config):
        self.receive(parameters)
        self._keep(self.held)
        trained = self._site.train_from(self.held)
        sent = self._quantiser.pack(trained - self.held) if self._quantiser else [trained]
        return sent, self._site.rows, {}


def serve(job):
    flwr.server.start_server(
        server_address=job["listen"],
        config=flwr.server.ServerConfig(num_rounds=10**6),
        strategy=strategy_of(job),
    )


def take_part(folder, number, job):
    from local_work import History, Site  # the server needs no torch

    site = Site(folder, number, job)
    # All hold the same model, so one copy is enough.
    history = History(folder, number, site, whole=number == 0 and job["passes"] > 0)
    client = Client(site, job, history.keep).to_client()
    flwr.client.start_client(server_address=job["address"], client=client, insecure=True)


if __name__ == "__main__":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as BayGO's launched agents do
    folder, role = sys.argv[1:]
    job = json.loads(Path(folder, "job.json").read_text())
    serve(job) if role == "server" else take_part(folder, int(role), job)
