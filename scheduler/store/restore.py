"""Loads a backup: its records as they are, and the indexes that they imply."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from scheduler.models.errors import ConflictError, InvalidRequestError, UnavailableError
from scheduler.store import codec, keys
from scheduler.store.audit.indexes import implied_by, kind_of
from scheduler.store.backup import Row, read_log
from scheduler.store.connection import Connection, Words, chunks

COMMANDS_AT_ONCE = 3000
WORDS_AT_ONCE = 2000
STAGED_S = 3600
_READ: dict[str, Callable[[Any], Any]] = {"string": str, "set": dict.fromkeys, "hash": codec.pairs, "zset": codec.pairs}
_WRITE = {"hash": "HSET", "set": "SADD", "zset": "ZADD"}
_READ_BY_VIEWS = (keys.HOST, keys.TENANT, keys.POOL, keys.LOT, keys.MIX, keys.HOLDS)
# Orders that have been carried out since, or overtaken; and what names a process or a server of that time.
_STALE_FIELDS = {
    keys.VM: ("waiter", "stop_by", "start_again", "reboot"),
    keys.HOST: ("agent_run", "late"),
    keys.META: ("guard", "floor", "swept", "grace", "review", "review_next", "review_since", "alert_turn"),
}


class Image:
    """The store to be. For each key: a dict of fields or of scores, a dict of members, or a string."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._keys: dict[str, tuple[str, Any]] = {}
        for row in rows:
            self._take(row)
        watched = {name for key in (keys.HEARTBEATS, keys.LATE) for name in self._keys.pop(key, ("", ()))[1]}
        self._indexes: dict[str, dict[str, object]] = defaultdict(dict)
        self.counts: dict[str, int] = defaultdict(int)
        for key, (_, contents) in self._keys.items():
            self._index(key, contents, watched)
        changes = self._indexes[keys.CHANGES] = {
            entry: n for n, entry in enumerate(self._indexes[keys.CHANGES], start=1)
        }
        self._keys.setdefault(keys.META, ("hash", {}))[1]["change"] = len(changes)
        self._keys |= {key: (kind_of(key), entries) for key, entries in self._indexes.items() if entries}

    def _take(self, row: Row) -> None:
        key, kind, contents = row
        if keys.family(key) not in (*keys.RECORDS, *keys.LOGS):
            raise ValueError("it has a key that no backup has")
        if kind == "none":
            self._keys.pop(key, None)
        elif kind.endswith("+"):
            self._keys.setdefault(key, (kind[:-1], {}))[1].update(codec.pairs(contents))
        else:
            self._keys[key] = kind, _READ[kind](contents)

    def _index(self, key: str, contents: Any, watched: set[str]) -> None:
        family = keys.family(key)
        name = key.removeprefix(family)
        self.counts[family] += 1
        for field in _STALE_FIELDS.get(family, ()):
            contents.pop(field, None)
        # It takes no VM, and cannot die, until it has been heard from.
        if family == keys.HOST and ("driver" in contents or name in watched):
            contents["unready"] = "1"
        if family in (keys.VM, keys.HOST):
            for (index, member), score in implied_by(key, contents).items():
                self._indexes[index][member] = score or 0
        if family == keys.HOST and "dead" in contents:
            self._indexes[keys.UNSETTLED][name] = 0
            # It may have come back since, and taken guests. The review itself asks only the living.
            if "agent" in contents:
                self._indexes[keys.UNREPORTED][name] = 0
        if family == keys.OWNER:
            self._indexes[keys.GROUPS if name.startswith(codec.GROUP) else keys.JOB_POOLS][name] = 0
            self._indexes[keys.RESTLESS][name] = "restored"
        if family in _READ_BY_VIEWS:
            self._indexes[keys.CHANGES][keys.change_entry(key)] = 0

    def __len__(self) -> int:
        return len(self._keys)

    def commands(self, stage: str) -> Iterator[Words]:
        for key, (kind, contents) in self._keys.items():
            if kind == "string":
                yield "SET", stage + key, contents
            else:
                step = -1 if kind == "zset" else 1
                words = (
                    list(contents) if kind == "set" else [word for pair in contents.items() for word in pair[::step]]
                )
                yield from ((_WRITE[kind], stage + key, *batch) for batch in chunks(words, WORDS_AT_ONCE))
            yield "EXPIRE", stage + key, STAGED_S
        yield from (("RPUSH", stage, *batch) for batch in chunks(list(self._keys), WORDS_AT_ONCE))
        yield "EXPIRE", stage, STAGED_S


def restore(connection: Connection, rows: Iterable[Row]) -> dict[str, int]:
    """All or nothing. Returns how many hosts and VMs there are."""
    stage = f"{keys.STAGE}{secrets.token_hex(4)}:"
    _swap(connection, stage=stage, check_only=True)
    try:
        # The tokens that are in use stay valid.
        image = Image(chain(rows, read_log(connection, keys.TOKENS, 0)))
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        if isinstance(error, InvalidRequestError):
            raise
        raise InvalidRequestError(f"the backup holds a damaged record ({type(error).__name__})") from None
    try:
        batch: list[Words] = []
        for command in image.commands(stage):
            batch.append(command)
            if len(batch) == COMMANDS_AT_ONCE:
                connection.exchange(*batch)
                batch.clear()
        connection.exchange(*batch)
        _swap(connection, stage=stage, count=len(image), stale=_stale_keys(connection))
    except BaseException:
        for page in connection.scan("SCAN", "MATCH", stage + "*"):
            connection.exchange(*[("DEL", key) for key in page])
        raise
    return {"hosts": image.counts[keys.HOST], "vms": image.counts[keys.VM]}


def _stale_keys(connection: Connection) -> list[str]:
    """What a store without a fleet may still hold, and the backup replaces."""
    names = (key.decode() for page in connection.scan("SCAN", "MATCH", keys.PREFIX + "*") for key in page)
    replaced = [name for name in names if keys.family(name) not in keys.OF_THE_PROCESSES]
    return [*replaced, keys.HOSTS, keys.HEARTBEATS, keys.LATE, keys.CHANGES, keys.RESOURCES]


def _swap(connection: Connection, **args: object) -> None:
    match connection.run("restore", args).get("refused"):
        case "in_use":
            raise ConflictError("the store holds a fleet; restore into an empty one, such as a new BERTH_DATA_DIR")
        case "expired":
            raise UnavailableError("the restore took over an hour, or Redis lost some of it; try again")
