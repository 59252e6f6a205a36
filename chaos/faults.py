"""The seeded schedule of faults. Each ends by itself, and counts only if it hit something."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import redis

from chaos import errands, wire
from chaos.layout import HOST_TIMEOUT_S, HOSTS
from chaos.producer import Producer
from chaos.stage import BEATS, LOOK_AGAIN_S, PRODUCER, REDIS, UNACKED, WORKERS, Stage
from scheduler.drivers.protocol import DriverUnreachableError
from scheduler.models import queues

FAULTS_PER_S = 3.5
# How long a fault that needs a message or a call waits for one.
LURK_S = 3.0
# The calls that change the world, some more often than their share, because more can go wrong around them.
ACTS = ["boot", "boot", "migrate", "migrate", "prepare", "receive", "stop", "remove", "destroy_disk", "drain", "fence"]

# Returns when it is over, with what it hit; or with None, if it missed.
Fault = Callable[[random.Random], str | None]


@dataclass(eq=False)
class _Ambush:
    """Lies in wait for the next call of a method, from whichever process."""

    method: str
    strike: Callable[[str, Callable[[], object]], object]
    victim: str | None = None
    sprung: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)


def _duration(chance: random.Random) -> float:
    """Half are brief. The others outlast the host timeout, leases, and at times the sockets' timeout."""
    return chance.uniform(0.05, 1) if chance.random() < 0.5 else chance.uniform(HOST_TIMEOUT_S, 2 * HOST_TIMEOUT_S)


class Faults:
    def __init__(self, stage: Stage, producer: Producer, seed: int) -> None:
        self._stage, self._ledger, self._producer = stage, stage.ledger, producer
        self._chance = random.Random(f"faults {seed}")
        self._ambushes: list[_Ambush] = []
        self._lock = threading.Lock()
        stage.intercept = self._intercept

    def inflict(self, count: int) -> None:
        """Returns when that many have hit, and the last is over."""
        menu, chance = self._menu(), self._chance
        # Each seed leaves some kinds out. With all of them at once, Redis is never up long enough for a host to die.
        weights = [weight * chance.choice([0, 1, 1, 2]) for _, weight in menu.values()]
        running: list[threading.Thread] = []
        while True:
            self._stage.raise_if_violated()
            running = [thread for thread in running if thread.is_alive()]
            if self._ledger.tallies["faults"].total() + len(running) < count:
                [kind] = chance.choices(list(menu), weights)
                strike = partial(self._strike, kind, menu[kind][0], random.Random(chance.random()))
                running.append(errands.begin(self._ledger, strike))
                time.sleep(chance.expovariate(FAULTS_PER_S))
            elif running:
                time.sleep(LOOK_AGAIN_S)
            else:
                return

    def _menu(self) -> dict[str, tuple[Fault, float]]:
        menu: dict[str, tuple[Fault, float]] = {}
        for whom, names, weight in (("worker", WORKERS, 4), ("beat", BEATS, 1), ("agent", HOSTS, 2.5)):
            for verb, fault in (("kill", self._kill), ("freeze", self._freeze)):
                menu[f"{verb} {whom}"] = partial(fault, list(names)), weight
        connected = [*WORKERS, *BEATS, *HOSTS, PRODUCER]
        return menu | {
            "kill Redis": (partial(self._kill, [REDIS]), 1.5),
            "freeze Redis": (partial(self._freeze, [REDIS]), 1),
            "cut power": (self._cut_power, 1),
            "cut connections": (partial(self._cut, connected), 5),
            "stall connections": (partial(self._stall, connected), 5),
            "lose replies": (partial(self._lose_replies, connected), 4),
            "freeze before an act": (self._freeze_before_act, 6),
            "kill after an act": (self._kill_after_act, 4),
            "drop a message": (self._drop_message, 3),
            "repeat a message": (self._repeat_message, 3),
            "replay old tasks": (lambda chance: "some" if self._producer.replay_tasks(chance) else None, 2),
            "empty the queues": (self._empty_queues, 3),
        }

    def _strike(self, kind: str, fault: Fault, chance: random.Random) -> None:
        # A fault that needs Redis misses while another has taken it away.
        with suppress(redis.ConnectionError, redis.TimeoutError):
            if hit := fault(chance):
                self._ledger.count("faults", kind, f"is over: {hit}")

    def _last(self, what: str, name: str, duration_s: float) -> str:
        self._ledger.note(f"fault begins: {what} {name} for {duration_s:.1f} s")
        for held in self._stage.relays if name == REDIS else [name]:
            self._ledger.note_hold_up(held, duration_s)
        time.sleep(duration_s)
        return name

    def _kill(self, names: Sequence[str], chance: random.Random) -> str | None:
        process = self._stage.processes[chance.choice(names)]
        if not process.is_running:
            return None
        process.kill(down_s := chance.uniform(0, 1) if process.name == REDIS else _duration(chance))
        return self._last("kill", process.name, down_s)

    def _freeze(self, names: Sequence[str], chance: random.Random) -> str | None:
        process = self._stage.processes[chance.choice(names)]
        if not process.is_running:
            return None
        process.freeze(duration_s := _duration(chance))
        return self._last("freeze", process.name, duration_s)

    def _cut_power(self, chance: random.Random) -> str | None:
        if not self._stage.world.hosts[host := chance.choice(list(HOSTS))].is_on:
            return None
        self._stage.power_off(host, duration_s := _duration(chance))
        return self._last("power off", host, duration_s)

    def _connected(self, names: Sequence[str], chance: random.Random) -> str | None:
        name = chance.choice(names)
        return name if name == PRODUCER or self._stage.processes[name].is_running else None

    def _cut(self, names: Sequence[str], chance: random.Random) -> str | None:
        if not (name := self._connected(names, chance)):
            return None
        self._stage.relays[name].cut(duration_s := _duration(chance))
        return self._last("cut", name, duration_s)

    def _stall(self, names: Sequence[str], chance: random.Random) -> str | None:
        if not (name := self._connected(names, chance)):
            return None
        self._stage.relays[name].stall(duration_s := _duration(chance), only_replies=chance.random() < 0.3)
        return self._last("stall", name, duration_s)

    def _lose_replies(self, names: Sequence[str], chance: random.Random) -> str | None:
        """Its commands run, and it cannot know that."""
        if not (name := self._connected(names, chance)):
            return None
        relay, duration_s = self._stage.relays[name], chance.uniform(0.3, 1)
        relay.stall(duration_s + 0.1, only_replies=True)
        self._last("lose replies to", name, duration_s)
        relay.cut(0)
        return name

    def _freeze_before_act(self, chance: random.Random) -> str | None:
        """Between a decision and its act, a moment that chance alone would hardly ever hit."""

        def strike(caller: str, carry_out: Callable[[], object]) -> object:
            process, duration_s = self._stage.processes[caller], chance.uniform(HOST_TIMEOUT_S, 2 * HOST_TIMEOUT_S)
            starts = process.starts
            process.freeze(duration_s)
            self._last(f"freeze before {method}", caller, duration_s)
            while process.is_frozen:
                time.sleep(LOOK_AGAIN_S)
            if not process.is_running or process.starts != starts:
                raise DriverUnreachableError("the caller was killed before it made this call")
            return carry_out()

        # The fence command is a process of its own, which a freeze of its worker would not hold up.
        method = chance.choice([act for act in ACTS if act != "fence"])
        return self._lie_in_wait(_Ambush(method, strike))

    def _kill_after_act(self, chance: random.Random) -> str | None:
        """Between an act and its report."""

        def strike(caller: str, carry_out: Callable[[], object]) -> object:
            try:
                return carry_out()
            finally:
                self._stage.processes[caller].kill(down_s := _duration(chance))
                self._last(f"kill after {method}", caller, down_s)

        method = chance.choice(ACTS)
        return self._lie_in_wait(_Ambush(method, strike))

    def _lie_in_wait(self, ambush: _Ambush) -> str | None:
        with self._lock:
            self._ambushes.append(ambush)
        ambush.sprung.wait(LURK_S)
        with self._lock:
            if ambush in self._ambushes:
                self._ambushes.remove(ambush)
                return None
        ambush.over.wait()
        return ambush.victim

    def _intercept(self, call: wire.Call, carry_out: Callable[[], object]) -> object:
        with self._lock:
            if ambush := next((ambush for ambush in self._ambushes if ambush.method == call.method), None):
                self._ambushes.remove(ambush)
        if not ambush:
            return carry_out()
        ambush.victim = call.caller
        ambush.sprung.set()
        try:
            return ambush.strike(call.caller, carry_out)
        finally:
            ambush.over.set()

    def _steal_message(self, chance: random.Random) -> tuple[bytes, bytes] | None:
        """Queues are mostly empty, so it waits in line with the workers."""
        queue = chance.choice([queues.REQUESTS, *queues.ALL])
        return cast(tuple[bytes, bytes] | None, self._stage.broker.brpop([queue], LURK_S))

    def _drop_message(self, chance: random.Random) -> str | None:
        stolen = self._steal_message(chance)
        return stolen[0].decode() if stolen else None

    def _repeat_message(self, chance: random.Random) -> str | None:
        if not (stolen := self._steal_message(chance)):
            return None
        self._stage.broker.lpush(*stolen)
        time.sleep(_duration(chance))
        self._stage.broker.lpush(*stolen)
        return stolen[0].decode()

    def _empty_queues(self, _: random.Random) -> str | None:
        """With the messages that workers hold, which then cannot be delivered again."""
        give_up = time.monotonic() + LURK_S
        while time.monotonic() < give_up:
            if self._stage.broker.delete(*queues.ALL, UNACKED, f"{UNACKED}_index"):
                return "all"
            time.sleep(LOOK_AGAIN_S)
        return None
