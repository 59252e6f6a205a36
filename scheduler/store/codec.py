"""Models to hash fields and back. Every stored value is text; Lua gives False for an absent one."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson

from scheduler.models import limits
from scheduler.models.reasons import QUEUED, reason_text
from scheduler.models.records import Hold, Host, LogEntry, Tenant, Vm
from scheduler.models.shapes import CPU, DISK, MEMORY, Amounts, Rank, Request, Selector, SetRule, Shape
from scheduler.models.specs import HostSpec, VmSpec
from scheduler.models.states import HostState, Storage, VmState
from scheduler.models.views import HostView, Lot, Mix

# What the request said. A field at its default is left out, and so is the same as one that was never given.
SPEC_FIELDS = ["need", "rules", "priority", "metadata", "deadline_ms", "storage", "image", "network", "user_data"]
# What scripts load and hand back. User data is large and secret, so it is only ever read on purpose.
VM_FIELDS = [
    *SPEC_FIELDS[:-1],
    *["state", "since", "created", "arrival", "host", "token", "reason"],
    *["lot", "recovering", "expires", "waiter", "logged"],
]

Fields = Mapping[str, Any]

DELETED = {"state": VmState.DELETED.value}
_STATES = {state.value: state for state in VmState}


def dumps(value: object) -> str:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()


def pairs(flat: Sequence[Any]) -> dict[Any, Any]:
    """A reply of HGETALL. cjson gives an empty one as an object."""
    items = iter(flat)
    return dict(zip(items, items, strict=True))


def text_pairs(flat: Sequence[bytes]) -> dict[str, str]:
    return pairs([word.decode() for word in flat])


def encode_amounts(amounts: Iterable[tuple[str, int]]) -> str:
    return ",".join([f"{resource}={amount}" for resource, amount in amounts])


@lru_cache(maxsize=8192)
def decode_amounts(text: str) -> Amounts:
    return tuple((resource, int(amount)) for resource, amount in (item.split("=") for item in text.split(",")))


@lru_cache(maxsize=8192)
def _decode_rules(text: str) -> tuple[Selector, Selector, tuple[SetRule, ...]]:
    return Shape.of({}, orjson.loads(text))[1:]


@lru_cache(maxsize=8192)
def decode_shape(need: str, rules: str | bool | None) -> Shape:
    return Shape(decode_amounts(need), *_decode_rules(rules)) if isinstance(rules, str) else Shape(decode_amounts(need))


def encode_vm(spec: VmSpec) -> dict[str, str]:
    fields = {"need": encode_amounts(spec.amounts().items())}
    if spec.require or spec.prefer or spec.apart or spec.together:
        fields["rules"] = dumps(spec.rules())
    if spec.priority:
        fields["priority"] = str(spec.priority)
    if spec.metadata:
        fields["metadata"] = dumps(spec.metadata)
    if spec.deadline:
        fields["deadline_ms"] = str(round(spec.deadline * 1000))
    if spec.storage:
        fields["storage"] = spec.storage.value
    if spec.image:
        fields["image"] = spec.image
    if spec.network:
        fields["network"] = spec.network
    if spec.user_data:
        fields["user_data"] = spec.user_data
    return fields


def vm_fields(row: Sequence[Any]) -> dict[str, Any]:
    """A row from lib/read_vm.lua."""
    return dict(zip([*VM_FIELDS, "lot_reason"], row, strict=True))


def is_settled(fields: Fields) -> bool:
    """Whether a pass has placed the VM or found that it does not fit."""
    return fields["state"] != "pending" or bool(fields.get("lot_reason"))


def decode_vm(vm_id: str, fields: Fields) -> Vm:
    get = fields.get
    tenant, _, name = vm_id.partition("/")
    state, host = _STATES[fields["state"]], get("host") or None
    if state is VmState.PENDING:
        reason = get("lot_reason") or QUEUED
    else:
        reason = reason_text(code, host) if (code := get("reason")) else None
    resources = dict(decode_amounts(fields["need"]))
    return Vm(
        name=name,
        tenant=tenant,
        state=state,
        host=host,
        reason=reason,
        group=None,
        cpu=resources.pop(CPU),
        memory_mib=resources.pop(MEMORY),
        disk_mib=resources.pop(DISK, None),
        resources=resources,
        priority=int(get("priority") or 0),
        rules_json=get("rules") or "{}",
        storage=Storage(storage) if (storage := get("storage")) else Storage.EPHEMERAL,
        image=get("image") or None,
        network=get("network") or None,
        deadline_s=int(deadline_ms) / 1000 if (deadline_ms := get("deadline_ms")) else None,
        metadata=orjson.loads(metadata) if (metadata := get("metadata")) else {},
        token=get("token") or None,
        created_ms=int(fields["created"]),
        since_ms=int(fields["since"]),
    )


def decode_log(fields: Fields) -> list[LogEntry]:
    entries = [LogEntry(int(fields["created"]), "created", "")]
    logged = int(fields.get("logged") or 0)
    for number in range(max(0, logged - limits.LOG_ENTRIES), logged):
        at_ms, event, detail = fields[f"log:{number % limits.LOG_ENTRIES}"].split(" ", 2)
        entries.append(LogEntry(int(at_ms), event, detail))
    return entries


def decode_rank(member: str, score: str) -> Rank:
    return Rank(int(score), int(member[:12], 16))


def queue_member(arrival: str, vm_id: str) -> str:
    return arrival + vm_id


def member_vm(member: str) -> str:
    return member[12:]


def vm_rank(fields: Fields, *, recovering: bool) -> Rank:
    return Rank.of(int(fields.get("priority") or 0), int(fields["arrival"], 16), recovering=recovering)


def decode_request(tenant: str, lot: str | None, row: Sequence[Any]) -> Request:
    member, score, need, rules = row
    return Request(member_vm(member), tenant, decode_shape(need, rules), decode_rank(member, score), lot)


def prefixed(fields: Fields, prefix: str) -> dict[str, int]:
    return {name[len(prefix) :]: int(value) for name, value in fields.items() if name.startswith(prefix)}


def encode_host(spec: HostSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "size": encode_amounts(spec.amounts().items()),
        "overcommit": dumps(spec.overcommit),
        "labels": dumps(spec.labels),
        "offered": spec.offer(),
    }


def decode_host_view(name: str, fields: Fields) -> HostView:
    return HostView(
        name=name,
        serial=int(fields["serial"]),
        offered=prefixed(fields, "offered:"),
        used=prefixed(fields, "used:"),
        labels=orjson.loads(fields["labels"]),
        dead="dead" in fields,
        cordoned="cordoned" in fields,
        late="late" in fields,
    )


def decode_host(name: str, fields: Fields, vms: int, heartbeat_ms: str | None, *, guard: bool) -> Host:
    view = decode_host_view(name, fields)
    resources = dict(decode_amounts(fields["size"]))
    heartbeat_ms = heartbeat_ms or fields.get("last_heartbeat")
    offered = {resource: view.offered.get(resource, 0) for resource in [*resources, *view.used]}
    return Host(
        name=name,
        state=HostState.of(dead=view.dead, late=view.late, guard=guard),
        cordoned=view.cordoned,
        late=view.late,
        fenced="fenced" in fields,
        cpu=resources.pop(CPU),
        memory_mib=resources.pop(MEMORY),
        disk_mib=resources.pop(DISK, None),
        resources=resources,
        overcommit=orjson.loads(fields["overcommit"]),
        labels=view.labels,
        offered=offered,
        used={resource: view.used.get(resource, 0) for resource in offered},
        overfull=any(amount > offered[resource] for resource, amount in view.used.items()),
        vms=vms,
        last_heartbeat_ms=int(heartbeat_ms) if heartbeat_ms else None,
    )


def decode_tenant(name: str, fields: Fields) -> Tenant:
    return Tenant(name, float(fields.get("weight", 1)), prefixed(fields, "quota:"), prefixed(fields, "used:"))


def decode_lot(lot_id: str, row: Sequence[Any]) -> Lot:
    flat, size, member, score, head_since = row
    fields = pairs(flat)
    return Lot(
        id=lot_id,
        tenant=fields["tenant"],
        shape=decode_shape(fields["need"], fields.get("rules")),
        gang="gang" in fields,
        size=size,
        reason=fields.get("reason", ""),
        head=member_vm(member),
        head_rank=decode_rank(member, score),
        waiting_since_ms=max(int(head_since), int(fields.get("hold_ended", 0))),
    )


def decode_holds(texts: Iterable[str]) -> list[Hold]:
    return sorted((Hold(**orjson.loads(text)) for text in texts), key=lambda hold: hold.until_ms)


def encode_mix(mix: Mix) -> str:
    return dumps([(encode_amounts(need), weight) for need, weight in mix.items()])


def decode_mix(text: str) -> Mix:
    return {decode_amounts(need): weight for need, weight in orjson.loads(text)}
