from __future__ import annotations

import re
import shlex
from dataclasses import replace
from importlib.metadata import version
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import click

from peer.cli.options import F
from peer.errors import BaygoError
from peer.provision.compose import compose_project
from peer.provision.deployment import Deployment, prepare, safe_name
from peer.provision.keys import issue_missing
from peer.provision.kubernetes import kubernetes_manifests
from peer.provision.output import Output, write_output
from peer.provision.source import is_checkout
from peer.provision.systemd import systemd_bundles
from peer.study.files import network_file, read_settings

_network = click.argument("path", metavar="NETWORK", type=click.Path(path_type=Path))
_out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write. Default: one named after this command, beside NETWORK.",
)
_neural = click.option("--neural", is_flag=True, help="Install torch, for neural studies to come.")
_requirements = click.option(
    "--requirements",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="What pip installs for your own code. Default: requirements.txt in the current folder.",
)
_include = click.option(
    "--include",
    "included",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A file or folder that your own code reads, such as pretrained weights. All sites get it.",
)


def _deployment(function: F) -> F:
    """The argument and options that every kind of deployment takes."""
    return _network(_out(_neural(_requirements(_include(function)))))


@click.group("deploy")
def command() -> None:
    """Write the files that run a network. Each agent gets its own key and rows, and no others."""


@command.command()
@_deployment
@click.option(
    "--subnet",
    type=IPv4Network,
    metavar="CIDR",
    help="The addresses to cut Docker networks from. Default: a /16 within 10.128.0.0/9.",
)
def compose(path: Path, subnet: IPv4Network | None, **options: Any) -> None:
    """A container an agent and a Docker network an edge, with Prometheus and Grafana."""
    deployment, folder = _prepared(path, "compose", **options)
    _write(deployment, compose_project(deployment, subnet, is_checkout(folder)), folder)
    click.echo(f"Start it with\n  cd {_typed(folder)} && docker compose up")


@command.command()
@_deployment
def systemd(path: Path, **options: Any) -> None:
    """A bundle for each device, with a hardened unit and its install script."""
    deployment, folder = _prepared(path, "systemd", **options)
    _write(deployment, systemd_bundles(deployment), folder)
    first = safe_name(next(iter(deployment.network.members)))
    click.echo("Copy each bundle to its own device, and install it there:")
    click.echo(f"  scp -rp {_typed(folder / first)} DEVICE:")
    click.echo(f"  ssh -t DEVICE sudo sh {first}/install.sh")


@command.command()
@_deployment
@click.option("--image", help="The agents' image, as the cluster pulls it. Default: baygo:VERSION.")
@click.option(
    "--monitoring",
    metavar="NAMESPACE",
    default="monitoring",
    show_default=True,
    help="The namespace that may read the metrics.",
)
def kubernetes(path: Path, image: str | None, monitoring: str, **options: Any) -> None:
    """Manifests with volumes, secrets, probes, and network policies for the graph."""
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", monitoring):
        raise BaygoError(f"--monitoring: {monitoring!r} cannot be the name of a namespace")
    deployment, folder = _prepared(path, "kubernetes", **options)
    extras = deployment.extras
    # A node keeps the image that it has under a tag, so other code gets another tag.
    tag = version("baygo"), extras, deployment.code.digest * bool(deployment.code.files())
    image = image or f"baygo:{'-'.join(filter(None, tag))}"
    _write(deployment, kubernetes_manifests(deployment, image, monitoring), folder)
    build = ["docker", "build", *["--build-arg", f"EXTRAS={extras}"] * bool(extras), "--tag", image]
    click.echo("Build the image, bring it to the cluster, and apply the manifests:")
    click.echo(f"  {shlex.join(build)} {_typed(folder / 'image')}")
    click.echo(f"  kubectl apply --server-side --filename {_typed(folder)}")


@command.command(hidden=True)
@_network
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def keys(path: Path, folder: Path) -> None:
    """What a Compose project runs before its agents."""
    settings = read_settings(path)
    issued = issue_missing(settings.network.linked(settings.learning.seed), folder)
    names = ", ".join(map(str, issued))
    click.echo(f"Issued credentials to {names}." if issued else "All credentials are in order.")


def _prepared(
    path: Path, kind: str, out: Path | None, neural: bool, **code: Any
) -> tuple[Deployment, Path]:
    deployment = replace(prepare(read_settings(path), **code), neural=neural)
    issued = deployment.credentials is not None and deployment.credentials.exists()
    if kind != "compose" and not issued and not deployment.network.insecure:
        click.echo(
            f"{deployment.credentials} does not exist, so a new authority is made. These agents "
            "cannot link with any that were deployed before.",
            err=True,
        )
    if kind != "compose":
        deployment = deployment.with_credentials()
    return deployment, out or network_file(path).parent / kind


def _write(deployment: Deployment, output: Output, folder: Path) -> None:
    for note in (*write_output(output, folder), *deployment.notes, *output.notes):
        click.echo(note, err=True)
    click.echo(
        f"Wrote the files for {len(deployment.network.members)} agents in {folder.absolute()}"
    )


def _typed(path: Path) -> str:
    return shlex.quote(str(path))
