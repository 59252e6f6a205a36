"""The reasons that scripts store as a code. Those of a VM that does not fit come from placement."""

QUEUED = "queued: waiting for the next placement pass"

_TEXTS = {
    "deadline": "deadline: was still pending at its deadline; `berth vm start` tries again",
    "gang_deadline": "deadline: its gang was still pending at a member's deadline; `berth vm start` tries it alone",
    "shared": "host_dead: {host} may still be writing to its disk; power it off, then run `berth host fence {host}`",
    "local": "host_dead: its disk is on {host}; bring that host back, or start afresh with `berth vm rebuild`",
    "detached": "host_dead: it lost its host while stopped; `berth vm start` places it again",
}


def reason_text(code: str, host: str | None) -> str:
    return _TEXTS[code].format(host=host)


def reason_code(reason: str) -> str:
    return reason.partition(":")[0]
