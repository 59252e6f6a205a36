"""What would mend the violations that an audit finds. Records are the truth, so they are never changed."""

import secrets
from dataclasses import dataclass, field

from scheduler.store import codec, keys
from scheduler.store.connection import Connection, chunks

BATCH = 200


@dataclass
class Fixes:
    # As lua/repair.lua takes them.
    entries: list[tuple[str, codec.Fields, str, str, str, str | bool]] = field(default_factory=list)
    counts: list[tuple[str, str, str]] = field(default_factory=list)
    # The sums leave out a damaged record, and the other VMs on its host, so no counter can be judged by them.
    records_are_sound: bool = True

    def apply(self, connection: Connection, turn: str) -> None:
        """Counters are judged by the indexes, so they wait for an audit that finds the indexes right."""
        for entries in chunks(self.entries, BATCH):
            changed = [entry for _, _, key, _, member, _ in entries for entry in _changed_by(key, member)]
            _repair(connection, turn=turn, entries=entries, counts=[], changed=changed)
        for counts in chunks([] if self.entries else self.counts, BATCH):
            changed = [keys.change_entry(key) for key, _, _ in counts]
            _repair(connection, turn=turn, entries=[], counts=counts, changed=changed)


def _changed_by(index: str, member: str) -> list[str]:
    family = keys.family(index)
    names = {
        keys.RESERVED: f"h:{index.removeprefix(family)}",
        keys.PARKED: f"l:{index.removeprefix(family)}",
        keys.CHANGES: member,
    }
    return [names[family]] if family in names else []


def _repair(connection: Connection, **args: object) -> None:
    connection.run("repair", {"request": secrets.token_hex(10), **args})
