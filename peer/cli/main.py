"""The `baygo` command. A subcommand is imported only when it is run, so that help is quick."""

from __future__ import annotations

import atexit
import gc
import io
import logging
import os
import signal
import sys
import time
from importlib import import_module

import click

from peer.errors import BaygoError, Terminated
from peer.limits import exhausted, spare_address_space

STARTED = time.monotonic()

_COMMANDS = {
    "demo": "Watch 12 agents learn together on generated sensor data.",
    "run": "Learn from tables or images, with one process an agent.",
    "simulate": "The same in one process, on a virtual clock, repeatably.",
    "describe": "Tabulate each column, overall, by group and by site.",
    "predict": "Predict with uncertainty, from a result or a live agent.",
    "export": "Write a model as ONNX or a state_dict, to use without BayGO.",
    "compare": "Test whether the larger of two nested models fits better.",
    "init": "Write a network file and its members' credentials.",
    "agent": "Run one agent of a network until it is stopped.",
    "status": "Show what each agent knows, whom it follows, what is down.",
    "study": "Submit a study to a network; list, show, approve or stop one.",
    "result": "Fetch a study's result and report from a running network.",
    "audit": "Show what a site approved and what left it.",
    "member": "Add, renew, revoke or remove a member.",
    "join": "Make a key that stays on this device, and a request to join.",
    "add-rows": "Give a running agent more rows.",
    "replace-rows": "Make a site's present rows, or a table, its record.",
    "withdraw": "Take a site's rows out of every posterior, for good.",
    "deploy": "Write files for Docker Compose, systemd or Kubernetes.",
    "adapt": "Fit a dif-maml launch model to a new task's few examples.",
    "reproduce": "Run an experiment of the papers: claim against result.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"peer.cli.{cmd_name.replace('-', '_')}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="baygo")
def baygo() -> None:
    """Sites that cannot share their data learn the model that pooling it would give."""


def _terminate(number: int, frame: object) -> None:
    raise Terminated(128 + number)


def main() -> None:
    # Before numpy and gRPC load. Agents share few cores, where extra threads cost dearly.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("PROMETHEUS_DISABLE_CREATED_SERIES", "True")
    # Otherwise pydantic reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Imports and ledgers make many objects and few cycles, so garbage is collected less often.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # spares the last collection, which would take apart every module
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr: a locale may be ASCII
    logging.basicConfig(format="%(message)s")
    # Unwinds like Ctrl-C, so that child processes and temporary files go too.
    signal.signal(signal.SIGTERM, _terminate)
    try:
        spare_address_space()
        sys.exit(baygo(prog_name="baygo", standalone_mode=False))
    except click.Abort:
        _fail("Interrupted.", 130)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except BaygoError as error:
        _fail(f"Error: {error}", 1)
    except Exception as error:
        if limit := exhausted(error):
            _fail(f"Error: {limit}", 1)
        if isinstance(error, OSError):
            _fail(f"Error: {error.filename or 'the system'}: {error.strerror or error}", 1)
        raise


def _fail(message: str, status: int) -> None:
    click.echo(message, err=True)
    sys.exit(status)
