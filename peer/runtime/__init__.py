"""Agents on real sockets: gRPC, TLS, checkpoints, metrics and the launcher."""
