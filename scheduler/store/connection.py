"""Talks to Redis: one round trip for any number of commands, retried briefly, with errors that users can act on."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import orjson
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from scheduler.models.errors import InvalidRequestError, UnavailableError
from scheduler.store.scripts import script

# Long enough to ride out a restart of Redis, short enough that a caller learns of an outage at once.
PATIENCE_S = 3.0
SOCKET_TIMEOUT_S = 5.0

Item = TypeVar("Item")


class Call(NamedTuple):
    """A script takes one JSON argument and answers with JSON."""

    script: str
    args: object = None


Words = tuple[str | bytes | float, ...]
Command = Call | Words


def _words(call: Call) -> Words:
    return b"EVALSHA", script(call.script).sha, b"0", orjson.dumps(call.args)


def chunks(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Connection:
    """Safe to share between threads, and after a fork."""

    def __init__(self, url: str, *, longest_block_s: float = 0) -> None:
        """Commands may block for a second or so, unless `longest_block_s` allows more."""
        try:
            self._pool = redis.ConnectionPool.from_url(
                url,
                protocol=2,
                socket_timeout=SOCKET_TIMEOUT_S + longest_block_s,
                socket_connect_timeout=PATIENCE_S,
                retry=Retry(NoBackoff(), 0),
                max_connections=10_000,
            )
        except ValueError:
            # The library's message may quote the password.
            raise InvalidRequestError("the Redis URL must look like redis://:PASSWORD@HOST:PORT/DB") from None
        where = self._pool.connection_kwargs
        self.address: str = where.get("path") or f"{where.get('host', 'localhost')}:{where.get('port', 6379)}"

    def close(self) -> None:
        self._pool.disconnect()

    def ping(self) -> Literal["up", "loading", "down"]:
        """One try, without retries."""
        try:
            self._exchange_once([[("PING",)]])
        except redis.BusyLoadingError:
            return "loading"
        except redis.RedisError:
            return "down"
        return "up"

    def run(self, name: str, args: object = None) -> Any:
        return self.exchange(Call(name, args))[0]

    def command(self, *words: str | bytes | float) -> Any:
        return self.exchange(words)[0]

    def atomically(self, calls: Sequence[Call]) -> list[Any]:
        """Runs the scripts with nothing in between them."""
        loads = [("SCRIPT", "LOAD", script(name).source) for name in {call.script for call in calls}]
        replies = self.exchange(*loads, ("MULTI",), *map(_words, calls), ("EXEC",))[-1]
        return [orjson.loads(reply) for reply in replies]

    def exchange(self, *commands: Command) -> list[Any]:
        """Any of the commands may run twice, which every script is written to allow."""
        give_up = time.monotonic() + PATIENCE_S
        pause_s = 0.02
        while True:
            try:
                return self._exchange_once([commands])
            except redis.exceptions.AuthenticationError:
                raise UnavailableError(f"Redis at {self.address} refused the password in the URL") from None
            except (redis.ConnectionError, redis.TimeoutError, redis.exceptions.ReadOnlyError) as error:
                if time.monotonic() + pause_s > give_up:
                    raise UnavailableError(
                        f"cannot reach Redis at {self.address} ({str(error).rstrip('.')}); is `berth up` running?"
                    ) from None
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, 0.25)
            except redis.exceptions.OutOfMemoryError:
                raise UnavailableError(f"Redis at {self.address} is out of memory; raise its maxmemory") from None
            except redis.exceptions.InvalidResponse:
                raise UnavailableError(f"the server at {self.address} is not Redis") from None
            except redis.ResponseError as error:
                raise UnavailableError(f"Redis at {self.address} refused a command: {error}") from None

    def stream(self, calls: Iterator[Call]) -> list[Any]:
        """Sends each call as soon as it is produced, so that Redis works on one while the caller makes the next."""
        sent: list[Call] = []

        def one_by_one() -> Iterator[list[Command]]:
            for call in calls:
                sent.append(call)
                yield [call]

        try:
            return self._exchange_once(one_by_one())
        except redis.RedisError:
            return self.exchange(*sent, *calls)

    def _exchange_once(self, groups: Iterable[Sequence[Command]]) -> list[Any]:
        # redis-py's command layer costs more than the round trip itself, so this goes to the connection.
        connection: Any = self._pool.get_connection()
        commands: list[Command] = []
        try:
            for group in groups:
                words = [_words(command) if isinstance(command, Call) else command for command in group]
                if words:
                    connection.send_packed_command(connection.pack_commands(words), check_health=False)
                commands += group
            replies, unloaded = [], []
            for index, command in enumerate(commands):
                try:
                    replies.append(connection.read_response())
                except redis.exceptions.NoScriptError:
                    assert isinstance(command, Call)
                    replies.append(None)
                    unloaded.append((index, command))
            for index, call in unloaded:
                connection.send_command("EVAL", script(call.script).source, *_words(call)[2:])
                replies[index] = connection.read_response()
        except BaseException:
            # Unread replies would be taken for the next caller's.
            connection.disconnect()
            raise
        finally:
            self._pool.release(connection)
        return [
            orjson.loads(reply) if isinstance(command, Call) else reply
            for command, reply in zip(commands, replies, strict=True)
        ]

    def scan(self, command: str, *words: str) -> Iterator[list[bytes]]:
        """Pages of SCAN (words: options) or of SSCAN, HSCAN or ZSCAN (words: the key)."""
        key, options = ((), words) if command == "SCAN" else (words[:1], words[1:])
        cursor = b"0"
        while True:
            cursor, page = self.command(command, *key, cursor, *options, "COUNT", 2000)
            yield page
            if cursor == b"0":
                return
