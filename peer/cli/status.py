import asyncio
import json
import sys

import click

from peer.cli.options import insecure_option, json_option, live_network


@click.command("status")
@click.argument("network_path", metavar="NETWORK")
@json_option
@insecure_option
def command(network_path: str, as_json: bool, insecure: bool | None) -> None:
    """Ask every agent of NETWORK how it stands. The exit status is 1 unless all are complete."""
    from peer.assembly.reports import AgentReport, is_complete
    from peer.report.terminal import console, printable, reports_table, table
    from peer.runtime.client import statuses

    network = live_network(network_path, insecure)
    answers = asyncio.run(statuses(network))
    reports = {name: each for name, each in answers.items() if isinstance(each, AgentReport)}
    silent = {name: each for name, each in answers.items() if isinstance(each, str)}
    # A member that cannot be called is judged by the neighbours that it has dialled.
    linked = {
        n for each in reports.values() for n, seen in each.neighbours.items() if seen.state == "up"
    }
    members = network.members
    vouched = {name for name in silent if name in linked and not members[name].bind}
    down = {name: problem for name, problem in silent.items() if name not in vouched}
    complete = is_complete(members.keys() - vouched, reports)
    if as_json:
        agents = [
            json.loads(report.to_json()) | {"bytes": report.bytes} for report in reports.values()
        ]
        sent = sum(report.bytes for report in reports.values())
        click.echo(
            json.dumps({"complete": complete, "bytes": sent, "down": down, "agents": agents})
        )
    else:
        out, lines = console(), [f"Down: {problem}" for problem in down.values()]
        lines += [
            f"{name} does not listen, and is linked to a neighbour." for name in sorted(vouched)
        ]
        for report in reports.values():
            if report.missing:
                lines.append(f"{report.id} lacks the data of {', '.join(report.missing)}.")
            lines += [
                f"{report.id} left out {n:,} rows: {why}." for why, n in report.left_out.items()
            ]
            seen = report.neighbours.items()
            lines += [each.problem for name, each in seen if each.problem and name not in down]
            lines += [f"Note: {note}." for note in report.notes]
        if reports:
            out.print(reports_table(reports, len(members)), "")
            best = min(reports.values(), key=lambda report: len(report.missing))
            if rows := [
                [name, *(f"{v:.6g}" if v is not None else "-" for v in each.values())]
                for name, each in best.coefficients.items()
            ]:
                out.print(table([f"coefficient at {best.id}", "mean", "sd"], rows), "")
        for line in [*dict.fromkeys(lines), "Complete." if complete else "Not complete."]:
            out.print(printable(line), soft_wrap=True)
    sys.exit(not complete)
