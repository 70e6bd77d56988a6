"""A TCP relay that puts each process behind a slow link: `slow_links.py DIALLED=LISTENING...`.

All of a process's connections share its link, which carries 10 Mbit/s each way. A byte takes 50 ms
from one process to another. With `--fast-servers`, those that listen have no limit on bandwidth.
"""

import asyncio
import socket
import sys
from collections import defaultdict
from contextlib import suppress
from functools import partial

import psutil

BYTES_A_SECOND, DELAY_SECONDS = 10e6 / 8, 0.05
_CHUNK_BYTES = 8192
# A sender may run this far ahead of its link, so that a late timer costs it no bandwidth.
_QUEUE_SECONDS = 0.03

_free_at = defaultdict(float)  # by process and direction
_owners = {}  # by local port


def owner_of(port):
    if port not in _owners:
        _owners.update({each.laddr.port: each.pid for each in psutil.net_connections("tcp")})
    return _owners.get(port)


async def carry(reader, writer, links):
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            for link in links:
                _free_at[link] = max(_free_at[link], loop.time()) + len(data) / BYTES_A_SECOND
            sent = max(_free_at[link] for link in links)
            loop.call_at(sent + DELAY_SECONDS, writer.write, data)
            await asyncio.sleep(sent - _QUEUE_SECONDS - loop.time())
    loop.call_later(_QUEUE_SECONDS + DELAY_SECONDS, writer.close)


async def relay(port, is_fast, from_caller, to_caller):
    try:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        to_caller.close()
        return
    for end in (to_caller, to_server):
        # Otherwise the kernel would queue many seconds of the link's traffic before the relay.
        end.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    caller, server = owner_of(to_caller.get_extra_info("peername")[1]), owner_of(port)
    there, back = [(caller, "up"), (server, "down")], [(caller, "down"), (server, "up")]
    await asyncio.gather(
        carry(from_caller, to_server, there[:1] if is_fast else there),
        carry(from_server, to_caller, back[:1] if is_fast else back),
    )


async def main(arguments):
    is_fast = "--fast-servers" in arguments
    for route in filter(lambda each: "=" in each, arguments):
        dialled, listening = (int(each.rpartition(":")[2]) for each in route.split("="))
        await asyncio.start_server(partial(relay, listening, is_fast), "127.0.0.1", dialled)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
