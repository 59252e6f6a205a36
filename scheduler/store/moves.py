"""Migrations and drains."""

import secrets
from collections.abc import Sequence
from typing import Literal

import orjson

from scheduler.models.answers import Move
from scheduler.models.errors import host_not_found
from scheduler.store import codec, keys
from scheduler.store.connection import Connection


class MoveStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def begin(self, moves: Sequence[tuple[Move, str]], drain: str | None = None) -> str | None:
        """Begins all of the moves, each given with its VM's token. Otherwise returns why none was begun."""
        args = {
            "token": secrets.token_urlsafe(12),
            "request": secrets.token_hex(10),
            "drain": drain or False,
            "moves": [(move.vm, token, move.to, move.live) for move, token in moves],
        }
        refused: str | None = self._connection.run("migrate", args).get("refused")
        return refused

    def drain(self, host: str, action: Literal["begin", "cancel", "finish"]) -> None:
        if self._connection.run("drain", {"name": host, "action": action}):
            raise host_not_found(host)

    def draining(self) -> list[str]:
        return sorted(map(bytes.decode, self._connection.command("SMEMBERS", keys.DRAINING)))

    def failures(self, host: str) -> dict[str, tuple[int, str]]:
        """By VM: how many of its migrations failed in the host's latest drain, and the last error."""
        stored = codec.text_pairs(self._connection.command("HGETALL", keys.DRAIN_FAILURES + host))
        return {vm_id: tuple(orjson.loads(text)) for vm_id, text in stored.items()}
