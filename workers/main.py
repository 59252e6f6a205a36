"""The `berth` command: the commands of scheduler.cli, and those that start processes."""

import os
import threading
from typing import Annotated

import typer

from scheduler.cli import app, run_app
from scheduler.cli.common import Config, examples


@app.command(rich_help_panel="Run", epilog=examples("berth up", "berth up --demo", "berth up --config berth.toml"))
def up(
    demo: Annotated[bool, typer.Option("--demo", help="Load a small fleet, schedule VMs and kill a host.")] = False,
    config: Config = None,
) -> None:
    """Run Redis, the workers, beat and Flower in the foreground, until Ctrl-C or SIGTERM."""
    from scheduler.settings import CONFIG_VARIABLE, load_settings
    from workers import services
    from workers.supervisor import Supervisor, configure_logging

    if demo:
        from workers import demo as show

        if CONFIG_VARIABLE not in os.environ:
            os.environ.update(show.SETTINGS | dict(os.environ))
    settings = load_settings()
    configure_logging(settings)
    supervisor = Supervisor(settings)

    def announce() -> None:
        password = "BERTH_FLOWER_PASSWORD" if settings.flower_password else services.flower_password_file(settings)
        print("Berth is ready. `berth url` prints the Redis URL for producers.")
        flower = f"http://{settings.flower_address}:{settings.flower_port}"
        print(f"Flower: {flower} (user {services.FLOWER_USER}, password in {password})", flush=True)

    with supervisor:
        if demo and not supervisor.stopping.is_set():
            show.refuse_real_fleet(supervisor.url)
            show.clear(supervisor.url)
        if supervisor.start_services():
            announce()
            if demo:
                threading.Thread(
                    target=show.Demo(supervisor.url, settings, supervisor.stopping).run, daemon=True
                ).start()
            supervisor.keep_running()
            if demo:
                show.clear(supervisor.url)


@app.command(rich_help_panel="Run", epilog=examples("berth run worker", "berth run beat"))
def run(
    service: Annotated[str, typer.Argument(help="worker, placer, maintenance, beat or flower.")],
    name: Annotated[str | None, typer.Option(help="Its name in `berth status` and Flower.")] = None,
    config: Config = None,
) -> None:
    """Run one service of the stack, for containers and process managers."""
    from workers import services

    if service not in services.SERVICES:
        raise typer.BadParameter(f"the service must be one of {', '.join(services.SERVICES)}")
    services.run(service, name)


def main() -> None:
    run_app()
