"""The `fedloom` command. Each command imports what it needs, so that `--help` does not load torch."""

import logging
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import typer

import fedloom.transport  # noqa: F401  (sets gRPC's environment before anything imports it)
from fedloom.errors import FedloomError, Interrupted, StoppedError
from fedloom.launch.cli import cluster, data, federation, results, training, user
from fedloom.launch.debugging import from_users_frame, under_debugger
from fedloom.report.logs import check_format, show_messages
from fedloom.system.processes import STOP_SIGNALS, handling, unless_echo

app = typer.Typer(
    help="Federated learning for PyTorch.", add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)

command: Callable[..., None]
for command in (training.init, training.run, training.sweep, training.master, training.worker):
    app.command()(command)
for command in (results.status, results.report, results.ui):
    app.command()(command)
app.command("eval")(results.evaluate)
for command in (results.export, results.predict, data.stats, training.retire):
    app.command()(command)
for command in (cluster.slurm, cluster.kubernetes, cluster.certs):
    app.command()(command)
app.add_typer(federation.federation, name="federation")
app.add_typer(federation.site, name="site")
app.add_typer(user.user, name="user")


@unless_echo
def _stop(number: signal.Signals) -> NoReturn:
    logging.getLogger("fedloom").error("stopped by %s", number.name)
    raise Interrupted(StoppedError.exit_code)


def main() -> None:
    show_messages()
    try:
        check_format()
        with handling(STOP_SIGNALS, _stop):
            app(prog_name="fedloom")
    except FedloomError as error:
        if under_debugger() and not isinstance(error, StoppedError):
            raise from_users_frame(error) from error.__cause__
        logging.getLogger("fedloom").log(
            logging.INFO if isinstance(error, StoppedError) else logging.ERROR, "%s", error
        )
        sys.exit(error.exit_code)
