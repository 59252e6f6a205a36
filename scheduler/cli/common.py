"""Options and helpers that the commands share. Heavy imports wait until a command runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from scheduler.client import Client


def _use_config(path: Path | None) -> None:
    # Through the environment, so that the processes of `berth up` read the same file.
    if path:
        os.environ["BERTH_CONFIG"] = str(path.absolute())


Config = Annotated[Path | None, typer.Option(help="A TOML file of settings.", callback=_use_config, is_eager=True)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
VmName = Annotated[str, typer.Argument(help="The VM's name.", show_default=False)]
TenantName = Annotated[str, typer.Option("--tenant", help="The VM's tenant.")]
CsvFile = Annotated[Path, typer.Argument(help="A CSV file.", show_default=False)]
Cpu = Annotated[str | None, typer.Option(metavar="COUNT", help="Whole CPUs.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="With a unit, such as 4GiB.")]
Disk = Annotated[str | None, typer.Option(metavar="SIZE", help="With a unit, such as 100GiB.")]
Resources = Annotated[list[str] | None, typer.Option("--resource", metavar="NAME=COUNT", help="Such as gpu=1.")]
Require = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A label the host must have; A,B is either.")
]


def group(help_text: str) -> typer.Typer:
    return typer.Typer(help=help_text, no_args_is_help=True)


def examples(*commands: str) -> str:
    return "\n\n".join(["Examples:", *(f"$ {command}" for command in commands)])


def client() -> "Client":
    from scheduler.client import Client

    return Client()


def pairs(option: str, items: list[str] | None, *, lists: bool = False) -> dict[str, Any] | None:
    """KEY=VALUE options as a mapping; None if there are none."""
    mapping: dict[str, Any] = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not equals or key in mapping:
            raise typer.BadParameter(f"{option} takes KEY=VALUE, each key once, not {item!r}")
        mapping[key] = value.split(",") if lists and "," in value else value
    return mapping or None


def given(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def size_fields(cpu: str | None, memory: str | None, disk: str | None, resources: list[str] | None) -> dict[str, Any]:
    return given(cpu=cpu, memory=memory, disk=disk, resources=pairs("--resource", resources))
