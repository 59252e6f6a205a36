"""VMs: storing requests, reading them back, and the changes that callers ask for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import chain
from typing import Any

import orjson

from scheduler.models.errors import ConflictError, NoCapacityError, OverQuotaError, vm_not_found
from scheduler.models.records import LogEntry, Vm
from scheduler.models.shapes import GANG_PREFIX, Rank, Request
from scheduler.models.specs import HostSpec, TenantSpec, VmSpec
from scheduler.models.states import TRANSITIONS, VmState
from scheduler.store import codec, keys
from scheduler.store.connection import Call, Connection, chunks
from scheduler.store.hosts import put_hosts_call, put_tenants_call

BATCH = 400
DELETED_AT_ONCE = 200
IDS_PER_SEARCH = 5000

# A VM's id and its hash fields.
Stored = tuple[str, dict[str, Any]]

_FIELD_NAMES = {"need": "size", "deadline_ms": "deadline", "owner": "group or pool"}
_ANSWER_FIELDS = ("state", "host", "token", "since", "reason", "lot_reason", "disk", "uid")


def conflict(vm_id: str, field: str) -> ConflictError:
    tenant, _, name = vm_id.partition("/")
    return ConflictError(
        f"tenant {tenant!r} has a VM {name!r} that differs in its {_FIELD_NAMES.get(field, field)}; "
        "choose another name, or delete that VM first"
    )


def set_label_conflict(vm_id: str, kind: str, label: str) -> ConflictError:
    name = vm_id.partition("/")[2]
    return ConflictError(f"VM {name!r}: {kind}.by must be {label!r}, as for the other VMs of that set")


def disk_cannot_shrink(name: str) -> ConflictError:
    return ConflictError(f"VM {name!r} has a disk, which cannot be made smaller")


def no_room_to_grow(name: str, place: str, resource: str) -> NoCapacityError:
    return NoCapacityError(f"VM {name!r} cannot grow: its {place} has too little {resource.removesuffix('_mib')}")


def no_quota_to_grow(name: str, resource: str) -> OverQuotaError:
    return OverQuotaError(f"VM {name!r} cannot grow: its tenant would pass its {resource.removesuffix('_mib')} quota")


def _request_key(request_id: str, action: str, vm_ids: Iterable[str]) -> str:
    """A caller may use one id, such as an order number, for different requests."""
    return blake2b("\n".join([request_id, action, *vm_ids]).encode(), digest_size=12).hexdigest()


def _submit_call(vms: Sequence[Stored], request: str, *, gang: bool = False, **args: object) -> Call:
    ids = [vm_id for vm_id, _ in vms]
    key = _request_key(request, "submit", ids)
    args |= {"request": key, "gang": gang and GANG_PREFIX + key}
    numbers: dict[tuple[tuple[str, str], ...], int] = {}
    spec_of = [numbers.setdefault(tuple(fields.items()), len(numbers)) for _, fields in vms]
    return Call("submit", {**args, "ids": ids, "specs": list(map(dict, numbers)), "spec_of": spec_of})


def _raise_refusal(vms: Sequence[Stored], reply: Mapping[str, Any]) -> None:
    match reply.get("refused"), reply.get("detail"):
        case "conflict", [index, field]:
            raise conflict(vms[index][0], field)
        case "deleting", int(index):
            raise ConflictError(f"the VM {vms[index][0]!r} is still being deleted; try again when it is gone")
        case "other_gang", int(index):
            raise ConflictError(
                f"the VM {vms[index][0]!r} is waiting already, so it cannot join a new gang; delete it first"
            )
        case "set_label", [index, kind, label]:
            raise set_label_conflict(vms[index][0], kind, label)


def _submitted(vms: Sequence[Stored], reply: Mapping[str, Any]) -> list[dict[str, Any]]:
    new = {"state": "pending", "created": reply["now"], "since": reply["now"], "awaited": True}
    results = [fields | new for _, fields in vms]
    for index, row in reply["known"]:
        results[index] = codec.vm_fields(row) if row else results[index] | codec.DELETED
    return results


def changed_vm(script: str, vm_id: str, reply: Mapping[str, Any]) -> Vm | None:
    name = vm_id.partition("/")[2]
    match reply.get("refused"), reply.get("detail"):
        case "not_found", _:
            raise vm_not_found(vm_id)
        case "state", state:
            raise ConflictError(f"cannot {script.partition('_')[0]} VM {name!r}: it is {state}; see `berth vm show`")
        case "no_capacity", [place, resource]:
            raise no_room_to_grow(name, place, resource)
        case "disk_shrinks", _:
            raise disk_cannot_shrink(name)
        case "over_quota", resource:
            raise no_quota_to_grow(name, str(resource))
    return codec.decode_vm(vm_id, codec.vm_fields(reply["vm"])) if reply["vm"] else None


def _bounds(tenant: str | None, after: str = "") -> tuple[str, str]:
    # "0" follows "/", so these enclose one tenant.
    return (f"({max(f'{tenant}/', after)}", f"({tenant}0") if tenant else (f"({after}", "+")


def _named(ids: Iterable[str], search: str) -> list[str]:
    search = search.lower()
    return [vm_id for vm_id in ids if search in vm_id.partition("/")[2].lower()]


class VmStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def check(self, vms: Sequence[Stored], request_id: str) -> None:
        """Raises what `submit` would, and writes nothing."""
        _raise_refusal(vms, *self._connection.exchange(_submit_call(vms, request=request_id, check_only=True)))

    def submit(self, vms: Sequence[Stored], request_id: str, *, waiter: str | None, gang: bool) -> list[dict[str, Any]]:
        """Stores the new VMs, all or none. Returns the fields of each, with `awaited` if the waiter will hear of it."""
        call = _submit_call(vms, request=request_id, waiter=waiter or False, gang=gang)
        [reply] = self._connection.exchange(call)
        _raise_refusal(vms, reply)
        return _submitted(vms, reply)

    def submit_each(self, vms: Mapping[str, Stored], waiter: str | None) -> dict[str, dict[str, Any]]:
        """`submit` for one VM under each request id, in one round trip. Leaves out those that are refused."""
        calls = [_submit_call([vm], request=request_id, waiter=waiter or False) for request_id, vm in vms.items()]
        replies = zip(vms.items(), self._connection.exchange(*calls), strict=True)
        return {request_id: _submitted([vm], reply)[0] for (request_id, vm), reply in replies if "refused" not in reply}

    def answers(self, waiter: str, timeout_s: float) -> Iterator[Stored]:
        """Blocks up to the timeout until passes have settled some of the waiter's VMs. Gives the changed fields."""
        pop = ("BLMPOP", timeout_s) if timeout_s else ("LMPOP",)
        popped = self._connection.command(*pop, 1, keys.REPLY + waiter, "LEFT", "COUNT", 20, confirm=True)
        for text in popped[1] if popped else ():
            for vm_id, *values, on_site in orjson.loads(text):
                fields = dict(zip(_ANSWER_FIELDS, values, strict=True))
                if not fields["since"]:
                    del fields["since"]
                yield vm_id, fields | on_site if on_site else fields

    def fields(self, ids: Sequence[str]) -> Iterator[dict[str, Any] | None]:
        for batch in chunks(ids, BATCH):
            yield from (codec.vm_fields(row) if row else None for row in self._connection.run("read_vms", batch))

    def get(self, vm_id: str) -> Vm:
        return self.get_queued(vm_id)[0]

    def get_queued(self, vm_id: str) -> tuple[Vm, Rank]:
        """The VM, and the rank that it has while it is pending."""
        if fields := next(self.fields([vm_id])):
            return codec.decode_vm(vm_id, fields), codec.vm_rank(fields, recovering=bool(fields["recovering"]))
        raise vm_not_found(vm_id)

    def log(self, vm_id: str) -> list[LogEntry]:
        flat = self._connection.command("HGETALL", keys.VM + vm_id)
        if not flat:
            raise vm_not_found(vm_id)
        return codec.decode_log(codec.text_pairs(flat))

    def differences(self, specs: Sequence[VmSpec]) -> Iterator[list[str] | None]:
        """For each request, the stored fields that differ from it; None if there is no such VM."""
        for batch in chunks(specs, BATCH):
            rows = self._connection.run("compare", [(spec.id, codec.encode_vm(spec)) for spec in batch])
            yield from (None if fields is False else list(fields) for fields in rows)

    def all(
        self, states: Iterable[VmState], tenant: str | None, after: str = "", search: str = "", page: int = BATCH
    ) -> Iterator[Vm]:
        """In order of id, from the one that follows `after`. A VM that exists throughout is seen exactly once.

        With `search`, only the records of those whose name holds it, in any letter case, are read.
        """
        states, count = set(states), IDS_PER_SEARCH if search else page
        start, end = _bounds(tenant, after)
        while True:
            pages = self._connection.run("list_vms", {"states": list(states), "from": start, "to": end, "page": count})
            ids = sorted(chain.from_iterable(pages))[:count]
            for batch in chunks(_named(ids, search), page):
                yield from (vm for vm in self.get_many(batch) if vm.state in states)
            if len(ids) < count:
                return
            start = "(" + ids[-1]

    def on_host(
        self, host: str, states: Sequence[VmState], tenant: str | None, after: str, search: str
    ) -> Iterator[Vm]:
        """As `all`. A site may have very many, so records are read only as they are asked for."""
        pages = self._connection.scan("SSCAN", keys.RESERVED + host)
        ids = sorted({vm_id.decode() for page in pages for vm_id in page})
        wanted = (vm_id for vm_id in ids if vm_id > after and tenant in (None, vm_id.partition("/")[0]))
        for batch in chunks(_named(wanted, search), BATCH):
            yield from (vm for vm in self.get_many(batch) if vm.host == host and vm.state in states)

    def count(self, tenant: str | None) -> dict[str, int]:
        """By state."""
        counts = self._connection.exchange(
            *[("ZLEXCOUNT", keys.STATE + state, *_bounds(tenant)) for state in TRANSITIONS]
        )
        return dict(zip(map(str, TRANSITIONS), counts, strict=True))

    def on_hosts(self, hosts: Sequence[str]) -> list[tuple[Vm, Request]]:
        """As `with_requests`, for the VMs on the hosts. One that is migrating is still on its source."""
        members = chain.from_iterable(
            self._connection.exchange(*[("SMEMBERS", keys.RESERVED + host) for host in batch])
            for batch in chunks(hosts, BATCH)
        )
        ids = sorted({vm_id.decode() for vm_ids in members for vm_id in vm_ids})
        wanted_hosts = set(hosts)
        return [(vm, request) for vm, request in self.with_requests(ids) if vm.host in wanted_hosts]

    def members(self, set_id: str) -> list[tuple[Vm, Request]]:
        return self.with_requests(
            sorted(map(bytes.decode, self._connection.command("SMEMBERS", keys.MEMBERS + set_id)))
        )

    def with_requests(self, ids: Sequence[str]) -> list[tuple[Vm, Request]]:
        """Each VM, with a request for what it holds now, ranked as its recovery would be."""
        found = []
        for vm_id, fields in zip(ids, self.fields(ids), strict=True):
            if fields:
                vm, shape = codec.decode_vm(vm_id, fields), codec.decode_shape(fields["need"], fields["rules"])
                found.append((vm, Request(vm_id, vm.tenant, shape, codec.vm_rank(fields, recovering=True))))
        return found

    def change(self, script: str, vm_id: str, request_id: str, **args: object) -> Vm | None:
        """Runs stop, start, reboot, rebuild or delete, once for each request id. Returns the VM, if it still exists."""
        args |= {"id": vm_id, "request": _request_key(request_id, script, [vm_id])}
        return changed_vm(script, vm_id, self._connection.run(script, args))

    def delete_many(self, ids: Sequence[str], request_id: str) -> int:
        """Returns how many of them existed."""
        batches = chunks(ids, DELETED_AT_ONCE)
        calls = (
            Call("delete_many", {"ids": batch, "request": _request_key(request_id, "delete", batch)})
            for batch in batches
        )
        return sum(len(self._connection.exchange(call)[0]) for call in calls)

    def update(
        self,
        updates: Sequence[tuple[VmSpec, Iterable[str]]],
        request_id: str,
        hosts: Sequence[HostSpec] = (),
        tenants: Sequence[TenantSpec] = (),
    ) -> None:
        """Takes the named fields, out of need, priority and metadata, from each spec.

        The hosts and tenants are stored in the same step, so that no waiting VM takes room that they add for a resize.
        """
        calls = [put_hosts_call(hosts), put_tenants_call(tenants)]
        for number, (spec, fields) in enumerate(updates):
            wanted = codec.encode_vm(spec)
            values = {field: wanted.get(field, False) for field in fields}
            calls.append(Call("update", {"id": spec.id, "request": f"{request_id}:{number}", **values}))
        for (spec, _), reply in zip(updates, self._connection.atomically(calls)[2:], strict=True):
            changed_vm("update", spec.id, reply)

    def get_many(self, ids: Sequence[str]) -> Iterator[Vm]:
        return (codec.decode_vm(vm_id, fields) for vm_id, fields in zip(ids, self.fields(ids), strict=True) if fields)
