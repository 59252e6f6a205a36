"""The key layout. Scripts write `K.vm` for `VM`, and get the text when they are loaded.

A name that ends in a colon is a prefix. A VM's id is "tenant/name".
"""

FORMAT = 1
PREFIX = f"berth:{FORMAT}:"

FORMAT_KEY = "berth:format"  # the newest format that has been used in this database
STAGE = "berth:restoring:"  # the keys of a restore, until they take their places

META = PREFIX + "meta"  # hash: counters, and the state of the sweep

VM = PREFIX + "vm:"  # hash, with its log in the fields log:0 to log:19
STATE = PREFIX + "state:"  # sorted set of VM ids for each state, in name order
DEADLINES = PREFIX + "deadlines"  # sorted set of pending VM ids by deadline
REQUESTS = PREFIX + "requests"  # sorted set of the request ids seen, by time

HOST = PREFIX + "host:"  # hash, with offered:RESOURCE and used:RESOURCE
HOSTS = PREFIX + "hosts"  # sorted set of host names, in name order
RESERVED = PREFIX + "reserved:"  # set of the VM ids that hold a reservation on a host
RESOURCES = PREFIX + "resources"  # hash: how many hosts offer each resource
HEARTBEATS = PREFIX + "heartbeats"  # sorted set of watched hosts by last heartbeat
LATE = PREFIX + "late"  # the same, for those that have been silent for half the timeout
DEAD = PREFIX + "dead_hosts"  # set
UNSETTLED = PREFIX + "unsettled"  # hash: hosts that died or came back, with how far their VMs are dealt with

BELL = PREFIX + "bell:"  # list on which a host's agent blocks: "" when its orders change, or the JSON of a question
SIMULATED_DUE = PREFIX + "simulated_due"  # sorted set of the simulated hosts that workers reconcile, by when
LEFTOVERS = PREFIX + "leftovers:"  # hash for each host: retired token -> JSON of what to remove
RETIRED = PREFIX + "retired:"  # sorted set for each host: tokens whose guests it has removed, by when
SHELVED = PREFIX + "shelved:"  # hash for each host: id of a disk that `rebuild` left there -> VM id
FAILED_STARTS = PREFIX + "failed_starts:"  # set for each host: VMs that failed to start there since one succeeded
AVOIDED = PREFIX + "avoided"  # sorted set of hosts that fail their starts, by when they get another chance
TO_FENCE = PREFIX + "to_fence"  # set of dead hosts with VMs on shared disks
FENCING = PREFIX + "fencing:"  # present while a host's fence command need not be run again
DRAINING = PREFIX + "draining"  # set of hosts
DRAIN_FAILURES = PREFIX + "drain_failures:"  # hash for each host: VM id -> JSON of [failed migrations, last error]

IMAGES = PREFIX + "images"  # hash: name -> JSON
SITES = PREFIX + "sites"  # set of the hosts that are sites
LEASE = PREFIX + "lease:"  # advisory lease of the process that runs a site, polls a pool or delivers alerts
LAUNCHES = PREFIX + "launches:"  # list for each site: the times of its latest launches
SHORTAGES = PREFIX + "shortages"  # sorted set of "SITE/FLAVOR" that a cloud had no room for, by when to try again

# An owner of VMs is "group:TENANT/NAME" or "pool:NAME".
OWNER = PREFIX + "owner:"  # hash: its spec, and the notes of its planner
OWNED = PREFIX + "owned:"  # set of the VM ids of each owner
NODES = PREFIX + "nodes:"  # hash for each job pool: name -> JSON of the node's place in its life
GROUPS = PREFIX + "groups"  # sorted set of owners, in name order
JOB_POOLS = PREFIX + "job_pools"  # likewise
RESTLESS = PREFIX + "restless"  # hash: owners that may have something to do -> a stamp of their last change

POOL = PREFIX + "pool:"  # hash for each shared storage pool, with offered:disk_mib and used:disk_mib
POOL_DISKS = PREFIX + "pool_disks:"  # hash for each: VM id -> MiB
POOL_HOSTS = PREFIX + "pool_hosts:"  # set for each, and for each local pool
POOL_LEFTOVERS = PREFIX + "pool_leftovers:"  # hash for each: id of a disk to destroy -> VM id

TENANT = PREFIX + "tenant:"  # hash, with quota:RESOURCE and used:RESOURCE
SET = PREFIX + "set:"  # hash for each apart or together set: placed members by label value
MEMBERS = PREFIX + "members:"  # set of the VM ids of each such set, placed or not
SET_LABELS = PREFIX + "set_labels"  # hash: the label that each set goes by

# A queue is a sorted set: the score is the urgency, the member is 12 hex digits of arrival and the VM's id.
READY = PREFIX + "ready:"  # queue of each tenant's VMs that no pass has seen yet
READY_TENANTS = PREFIX + "ready_tenants"  # sorted set of tenants that have such VMs, by when they were last served
PARKED = PREFIX + "parked:"  # queue of each lot
LOT = PREFIX + "lot:"  # hash: a lot's tenant, shape and reason
LOTS = PREFIX + "lots"  # set of lot ids
HOLDS = PREFIX + "holds"  # hash: JSON of the room held for a lot
MIX = PREFIX + "mix"  # JSON of the recent request sizes

CHANGES = PREFIX + "changes"  # sorted set of what views must read again, by change number
TOMBSTONES = PREFIX + "tombstones"  # list of the entries of CHANGES that may be trimmed

EVENTS = PREFIX + "events"  # stream; lua/lib/events.lua has its format
COUNTERS = PREFIX + "counters"  # hash: totals that only grow
PLACED = PREFIX + "placed"  # hash: how many VMs were placed in each slot of the last hour

ALERTS = PREFIX + "alerts"  # hash: JSON of each open alert
OUTBOX = PREFIX + "outbox:"  # list for each channel: JSON of the messages to deliver
TOKENS = PREFIX + "tokens"  # hash: SHA-256 of an HTTP token -> JSON

UNREPORTED = PREFIX + "unreported"  # set of the hosts that have yet to report after a restore or a failover
TWINS = PREFIX + "twins:"  # set for each VM: hosts with a guest of it that is newer than the store
WITH_NEWER = PREFIX + "with_newer"  # set of the hosts that have such guests
BACKUP = PREFIX + "backup"  # present while a backup is being read
WRITTEN = PREFIX + "written"  # set of the records that have been written since it began
WRITTEN_PAGE = PREFIX + "written_page"  # JSON of those that it was given last
DISK_FULL = PREFIX + "disk_full"  # present while new things are refused for lack of disk

QUESTIONS = PREFIX + "questions"  # list of what callers are asking of any worker
PLACER = PREFIX + "placer"  # advisory lease of the worker that is running passes
DOORBELL = PREFIX + "doorbell"  # list on which that worker blocks
REPLY = PREFIX + "reply:"  # list on which a caller waits for its VMs
TICK = PREFIX + "tick:"  # present while a periodic task need not be sent again
PULSES = PREFIX + "pulses"  # hash: when each process last made progress
SET_ASIDE = PREFIX + "set_aside"  # list of the latest messages that could not be handled

# A backup holds the records as of one instant, and the logs up to it. A restore works the indexes out from them.
RECORDS = {
    *(META, VM, HOST, RESOURCES, LEFTOVERS, SHELVED, AVOIDED, TO_FENCE, DRAINING, DRAIN_FAILURES, IMAGES, SHORTAGES),
    *(OWNER, NODES, POOL, POOL_HOSTS, POOL_LEFTOVERS, TENANT, SET, SET_LABELS, LOT, HOLDS, MIX, TWINS, WITH_NEWER),
}
LOGS = {REQUESTS, RETIRED, TOKENS, HEARTBEATS, LATE}
# A restore leaves these as they are.
OF_THE_PROCESSES = {
    EVENTS,
    COUNTERS,
    PLACED,
    ALERTS,
    OUTBOX,
    TOKENS,
    PULSES,
    TICK,
    PLACER,
    LEASE,
    BELL,
    REPLY,
    DISK_FULL,
}


def family(key: str) -> str:
    """The key's prefix, if it has one of its own; otherwise the key."""
    return key[: key.find(":", len(PREFIX)) + 1] or key


_CHANGE_KINDS = {HOST: "h", TENANT: "t", POOL: "p", LOT: "l", SET: "s"}


def change_entry(key: str) -> str:
    """What stands for a record in the log of changes, as lua/lib/changes.lua has it."""
    prefix = family(key)
    return f"{_CHANGE_KINDS[prefix]}:{key.removeprefix(prefix)}" if prefix != key else key.removeprefix(PREFIX)
