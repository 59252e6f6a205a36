"""Reads a request's JSON within the limits, and names the bodies that are not the Client's own models."""

from typing import Annotated, Any, Literal

import orjson
from fastapi import Request
from pydantic import Field, model_validator
from starlette.requests import ClientDisconnect

from scheduler.models.errors import InvalidRequestError
from scheduler.models.fields import (
    Count,
    Cpus,
    DiskMib,
    Flag,
    MemoryMib,
    Name,
    Resources,
    Text,
    is_nested_beyond,
    sizes_in_mib,
)
from scheduler.models.group_spec import GroupSpec
from scheduler.models.pool_spec import PoolSpec
from scheduler.models.specs import HostSpec, ImageSpec, TenantSpec, VmSpec
from scheduler.models.validation import Strict
from scheduler.web import limits
from scheduler.web.errors import TooLargeError

Fields = dict[str, Any]


async def read_fields(request: Request, most_bytes: int = limits.BODY_BYTES) -> Fields:
    try:
        fields = orjson.loads(await _read(request, most_bytes))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not JSON in UTF-8 (at character {error.pos})") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("the body must be a JSON object")
    if is_nested_beyond(fields, limits.BODY_NESTING):
        raise InvalidRequestError(f"the body is nested more than {limits.BODY_NESTING} deep")
    return fields


async def _read(request: Request, most_bytes: int) -> bytearray:
    body, announced = bytearray(), int(request.headers.get("content-length", 0))
    if announced <= most_bytes:
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    break
            else:
                return body
        except ClientDisconnect:
            raise InvalidRequestError("the body was cut short") from None
    raise TooLargeError(f"the body is larger than {most_bytes // 2**20} MiB")


class Batch(Strict):
    """One bad VM stores none. A gang is placed whole, or waits whole."""

    vms: Annotated[list[VmSpec], Field(max_length=limits.BATCH_VMS)]
    gang: Flag = False


class UncheckedBatch(Strict):
    """The Client checks the VMs, far faster than `Batch` would."""

    vms: list[Any]
    gang: Flag = False


class NewSize(Strict):
    """What is left out stays as it is."""

    cpu: Cpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    resources: Resources | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_sizes(cls, given: Fields) -> Fields:
        return sizes_in_mib(given, round_up=True)


class Report(Strict):
    state: Literal["running", "stopped", "failed"]
    token: Annotated[Text, Field(description="The VM's `token` when the producer started it.")]
    detail: str = ""


class NewCount(Strict):
    count: Count


class Heartbeats(Strict):
    hosts: list[Name]


class Declarations(Strict):
    """As a file for `berth apply`."""

    images: list[ImageSpec] | None = None
    hosts: list[HostSpec] | None = None
    tenants: list[TenantSpec] | None = None
    vms: list[VmSpec] | None = None
    groups: list[GroupSpec] | None = None
    pools: list[PoolSpec] | None = None
