"""The commands that talk to a running Berth, or need none. workers/main.py adds those that start one."""

import atexit
import gc
import os
import sys
from typing import NoReturn

import typer

from scheduler.cli import groups, guests, hosts, notices, pools, questions, system, vms
from scheduler.cli.common import Config, examples
from scheduler.models.errors import BerthError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples("berth up --demo", "berth host import hosts.csv", "berth vm create web-1 --cpu 2 --memory 4GiB"),
)
app.add_typer(vms.app, name="vm", rich_help_panel="Manage")
app.add_typer(hosts.app, name="host", rich_help_panel="Manage")
app.add_typer(groups.app, name="group", rich_help_panel="Manage")
app.add_typer(pools.app, name="pool", rich_help_panel="Manage")
app.add_typer(guests.images, name="image", rich_help_panel="Manage")
app.add_typer(system.tenants, name="tenant", rich_help_panel="Manage")
app.add_typer(system.app)
app.add_typer(questions.app)
app.add_typer(notices.app)
app.add_typer(notices.alerts, name="alert", rich_help_panel="Inspect")
app.add_typer(notices.tokens, name="token", rich_help_panel="Manage")


@app.callback()
def _options(context: typer.Context, config: Config = None) -> None:
    """Berth decides where virtual machines run."""
    # A large import makes millions of objects and no cycles; at its default pace the collector doubles the time.
    # Commands that run for months must keep collecting.
    if context.invoked_subcommand not in ("up", "run", "agent", "events"):
        gc.set_threshold(200_000)


def _fail(message: str, status: int) -> NoReturn:
    print(f"berth: {message}", file=sys.stderr)
    sys.exit(status)


def run_app() -> None:
    """Runs a command, and turns any error into a line on standard error."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Python's last collections would add a fifth to a short command's time.
    atexit.register(gc.freeze)
    try:
        sys.exit(app(standalone_mode=False, prog_name="berth"))
    except BerthError as error:
        _fail(str(error), 1)
    except BrokenPipeError:
        os._exit(0)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            sys.exit(2)
        _fail(f"{error.format_message()} See --help.", 2)
