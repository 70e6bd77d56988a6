"""Keeps a competitor's processes on this machine: NVFlare finds its address by dialling outside."""

import sys


def _refuse_other_hosts(event, arguments):
    address = arguments[1] if event == "socket.connect" else None
    if isinstance(address, tuple) and address[0] not in (
        "localhost",
        "127.0.0.1",
        "::1",
        "0.0.0.0",
    ):
        raise OSError(f"{address[0]} is not this machine")


sys.addaudithook(_refuse_other_hosts)
