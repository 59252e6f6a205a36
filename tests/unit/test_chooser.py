"""The cached, vectorised choice against a plain loop over the hosts."""

from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler.models.shapes import SetRule, Shape, label_values, unmatched
from scheduler.models.views import HostView
from scheduler.placement import rooms
from scheduler.placement.chooser import Chooser
from scheduler.placement.fleet import Fleet
from scheduler.placement.policies import POLICIES, Candidates
from scheduler.placement.ranking import score_bits
from scheduler.placement.sets import Sets

VALUES = st.sampled_from("abc")
LABELS = st.dictionaries(
    st.sampled_from(["rack", "net"]), VALUES | st.lists(VALUES, min_size=1, max_size=2, unique=True)
)
SELECTORS = st.dictionaries(
    st.sampled_from(["rack", "net"]), st.lists(VALUES, min_size=1, max_size=2).map(tuple), max_size=2
).map(lambda selector: tuple(selector.items()))
OFFERS = st.fixed_dictionaries(
    {"cpu": st.sampled_from([4, 8, 16]), "memory_mib": st.sampled_from([8, 32, 64])},
    optional={"gpu": st.integers(1, 2)},
)
NEEDS = st.fixed_dictionaries(
    {"cpu": st.integers(1, 4), "memory_mib": st.integers(1, 12)}, optional={"gpu": st.just(1)}
)


def set_rules(kind):
    rules = st.builds(
        lambda by, soft: (SetRule(kind, by, by, soft),), st.sampled_from(["host", "rack", "net"]), st.booleans()
    )
    return st.just(()) | rules


SHAPES = st.builds(
    lambda need, require, prefer, apart, together: Shape(tuple(need.items()), require, prefer, apart + together),
    NEEDS,
    st.just(()) | SELECTORS,
    SELECTORS,
    set_rules("apart"),
    set_rules("together"),
)
STEPS = st.one_of(
    SHAPES,
    NEEDS.map(lambda need: Shape(tuple(need.items()))),
    st.tuples(st.sampled_from(["cordoned", "late", "dead"]), st.integers(0, 100)),
)


def plain_choice(fleet, policy, hosts, shape, counts):
    need, standings = dict(shape.need), []
    for row, host in enumerate(hosts):
        free = {resource: amount - host.used.get(resource, 0) for resource, amount in host.offered.items()}
        if host.dead or host.cordoned or any(free.get(resource, 0) < amount for resource, amount in need.items()):
            continue
        if any(unmatched(shape.require, host.labels, host.name)):
            continue
        unlabelled, crowding, breaks_hard_rule = False, 0, False
        for rule in shape.set_rules:
            members, values = counts[rule.set_id("t")], label_values(host.labels, rule.by, host.name)
            if rule.kind == "apart":
                offence = sum(members[value] for value in values)
            else:
                offence = 15 * bool(members and all(members[value] < max(members.values()) for value in values))
            breaks_hard_rule |= not rule.soft and bool(offence or not values)
            unlabelled |= not values
            crowding += offence
        if not breaks_hard_rule:
            columns = [
                np.array([[amounts.get(r, 0)] for r in fleet.resources]) for amounts in (need, free, host.offered)
            ]
            score = policy.score(columns[0], Candidates(columns[1], columns[2], fleet.largest[row : row + 1]))
            missed = len(list(unmatched(shape.prefer, host.labels, host.name)))
            standings.append((host.late, unlabelled, crowding, missed, score_bits(score)[0], row))
    return min(standings)[-1] if standings else None


@settings(max_examples=300)
@given(
    st.lists(st.tuples(OFFERS, LABELS), min_size=1, max_size=25),
    st.lists(STEPS, min_size=5, max_size=40),
    st.sampled_from(list(POLICIES)),
)
def test_the_choice_equals_a_plain_loop(sizes, steps, policy_name):
    hosts = [HostView(f"h{n}", n, offered, {}, labels) for n, (offered, labels) in enumerate(sizes)]
    mix = {step.need: 1.0 for step in steps if isinstance(step, Shape)}
    fleet = Fleet(hosts)
    chooser, policy, sets = (
        Chooser(fleet, POLICIES[policy_name], mix),
        POLICIES[policy_name](fleet, mix),
        Sets(fleet, {}),
    )
    counts = {f"t/{kind}/{by}": Counter() for kind in ("apart", "together") for by in ("host", "rack", "net")}
    for step in steps:
        if not isinstance(step, Shape):
            flag, row = step[0], step[1] % len(hosts)
            hosts[row] = replace(hosts[row], **{flag: not getattr(hosts[row], flag)})
            assert fleet.update(hosts[row])
            continue
        # Crowding is exact up to 15 members; past that it is measured from the emptiest domain.
        if any(counts[set_id].total() > 15 for set_id in step.set_ids("t")):
            continue
        row = chooser.choose(step, sets.of("t", step))
        assert row == plain_choice(fleet, policy, hosts, step, counts)
        if row is not None:
            fleet.book(row, fleet.vector(step.need))
            hosts[row] = replace(hosts[row], used=dict(Counter(hosts[row].used) + Counter(dict(step.need))))
            for rule, members in sets.of("t", step):
                members.count(row, 1)
                counts[rule.set_id("t")].update(label_values(hosts[row].labels, rule.by, hosts[row].name))


def test_choices_stay_right_and_memory_bounded_while_rooms_are_compacted(monkeypatch):
    monkeypatch.setattr(rooms, "_LEAST_SLOTS", 4)
    hosts = [HostView(f"h{n}", n, {"cpu": 400, "memory_mib": 9000 + n}) for n in range(6)]
    fleet = Fleet(hosts)
    chooser, policy = Chooser(fleet, POLICIES["spread"], {}), POLICIES["spread"](fleet, {})
    for number in range(500):
        shape = Shape((("cpu", 1 + number % 3), ("memory_mib", 1 + number % 7)))
        row = chooser.choose(shape)
        assert row == plain_choice(fleet, policy, hosts, shape, {})
        fleet.book(row, fleet.vector(shape.need))
        hosts[row] = replace(hosts[row], used=dict(Counter(hosts[row].used) + Counter(dict(shape.need))))
    assert fleet.rooms.generation > 10
    assert len(fleet.rooms.first_row) <= 16
