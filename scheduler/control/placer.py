"""Runs placement passes: refresh the view, plan, commit."""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from scheduler.models.views import Work
from scheduler.placement.holds import HoldKeeper
from scheduler.placement.planner import Planner
from scheduler.placement.view import View
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.connection import chunks

log = logging.getLogger(__name__)

# How many VMs a pass reads, and how many of them one script commits.
BATCH, COMMIT = 1200, 200
# One task runs passes for at most this long, so that its worker can see to other messages.
SHIFT_S = 2.0
LEASE_S = SHIFT_S + 1.5
# After a small pass that nobody is waiting for, a pause lets the next one be larger.
GATHER_S, SMALL_PASS = 0.015, 100
MOST_COMPANIONS, SETS_PER_READ = 200, 20
HOLD_REVIEW_S = 0.5


class Outcome(NamedTuple):
    handled: int
    more: bool
    awaited: bool


class Placer:
    """Any number may run at once, since the commit rechecks everything. The lease only keeps them from colliding."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._passes, self._policy = store.passes, settings.policy
        self._view = View(settings.policy)
        self._holds = HoldKeeper(settings.hold_after, settings.hold_for)
        self._holds_reviewed = float("-inf")
        self._busy = threading.Lock()

    def serve(self, linger_s: float = 0, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Runs passes until there is no work, unless another worker is doing so.

        Lingering for more spares the next request the cost of a Celery message.
        """
        token = secrets.token_hex(8)
        if not self._busy.acquire(blocking=False):
            return
        try:
            if not self._passes.take_lease(token, LEASE_S, self._policy):
                return
            more = False
            try:
                more = self._work_shift(linger_s, should_stop)
            finally:
                self._passes.drop_lease(token, more=more)
        finally:
            self._busy.release()

    def _work_shift(self, linger_s: float, should_stop: Callable[[], bool]) -> bool:
        """Returns whether work is left."""
        now = time.monotonic()
        shift_ends, idle_ends = now + SHIFT_S, now
        outcome = self.run_pass()
        while True:
            now = time.monotonic()
            if outcome.handled:
                idle_ends = now + linger_s
            if now >= shift_ends or should_stop() or not (outcome.more or now < idle_ends):
                return outcome.more
            if not outcome.more and not outcome.awaited and 0 < outcome.handled < SMALL_PASS:
                time.sleep(GATHER_S)
            outcome = self.run_pass(0 if outcome.more else max(0.01, min(shift_ends, idle_ends) - now))

    def run_pass(self, wait_s: float = 0) -> Outcome:
        try:
            return self._pass(wait_s)
        except BaseException:
            # The view may hold bookings that were never committed.
            self._view = View(self._policy)
            raise

    def _pass(self, wait_s: float) -> Outcome:
        view = self._view
        changes, work = self._passes.refresh(view.cursor, batch=BATCH, wait_s=wait_s)
        view.apply(changes)
        self._add_awake_lots(work)
        if work.set_sizes:
            self._add_companions(work)
        outcome = self._place(work) if work.lines else Outcome(0, more=False, awaited=False)
        if view.backlog.lots and view.fleet.gained:
            # These gains came while the lots were still being read for earlier ones.
            outcome = outcome._replace(more=True)
        if view.backlog.lots and time.monotonic() - self._holds_reviewed >= HOLD_REVIEW_S:
            self._review_holds()
        return outcome

    def _add_awake_lots(self, work: Work) -> None:
        view = self._view
        if not view.backlog.lots:
            if work.lines:
                view.fleet.take_gains()
            return
        wanted, unread = view.backlog.to_read(view.fleet, BATCH)
        if wanted:
            parked = self._passes.read_lots(wanted)
            work.lines += parked.lines + unread
            work.sets |= parked.sets
            work.set_sizes |= parked.set_sizes
            work.awaited |= parked.awaited

    def _add_companions(self, work: Work) -> None:
        """A `together` set is begun with room for all its pending members, wherever they are in the queue."""
        read = Counter(request.hard_together_set() for line in work.lines for request in line.requests)
        unread = [set_id for set_id, size in work.set_sizes.items() if 0 < read[set_id] < size <= MOST_COMPANIONS]
        for batch in chunks(unread, SETS_PER_READ):
            members = self._passes.read_members(batch)
            work.companions += members.companions
            work.sets = members.sets | work.sets

    def _place(self, work: Work) -> Outcome:
        planner, read = Planner(self._view, work), sum(len(line.requests) for line in work.lines)
        refused = self._passes.commit_each(planner.parts(COMMIT), self._policy) if read > COMMIT else Counter()
        plan = planner.plan()
        for part in plan.split(COMMIT):
            # After a refusal, the room that seemed taken may be free, so "does not fit" is not to be trusted.
            if refused:
                part.parked, part.reasons = [], {}
            if part:
                refused += self._passes.commit(part, self._policy)
        if refused:
            log.debug("commit refused %s; planning those again", dict(refused))
        else:
            self._view.backlog.put_to_sleep(planner.blockers)
        return Outcome(read, plan.more or bool(refused), work.awaited)

    def _review_holds(self) -> None:
        self._holds_reviewed = time.monotonic()
        if not (due := self._holds.due(self._view)):
            return
        counts = self._passes.read_sets({set_id for lot in due for set_id in lot.shape.set_ids(lot.tenant)})
        ended, begun = self._holds.review(self._view, due, counts)
        if ended or begun:
            self._passes.put_holds(ended, begun)
        for hold in begun:
            log.info("hold_begun vm=%s host=%s", hold.vm, hold.host)
