"""Quotas and fair shares."""

from collections.abc import Mapping

from scheduler.models.records import Tenant
from scheduler.models.shapes import VMS, Amounts


def exceeded_quota(tenant: Tenant, need: Amounts, vms: int = 1, *, recovering: bool = False) -> str | None:
    """The first resource in which `vms` VMs that need this much in all would take the tenant past its quota.

    New work must leave room for the tenant's VMs that await recovery.
    """
    if tenant.quota:
        for resource, amount in (*need, (VMS, vms)):
            promised = 0 if recovering else tenant.recovering.get(resource, 0)
            if resource in tenant.quota and tenant.used.get(resource, 0) + promised + amount > tenant.quota[resource]:
                return resource
    return None


def charge(tenant: Tenant, need: Amounts, sign: int, *, recovering: bool = False) -> None:
    if recovering:
        _add(tenant.recovering, need, -sign)
        tenant.recovering = {resource: amount for resource, amount in tenant.recovering.items() if amount}
    _add(tenant.used, need, sign)


def _add(used: dict[str, int], need: Amounts, sign: int) -> None:
    for resource, amount in need:
        used[resource] = used.get(resource, 0) + sign * amount
    used[VMS] = used.get(VMS, 0) + sign


def weighted_share(tenant: Tenant, fleet_total: Mapping[str, int]) -> float:
    """The tenant's largest share of any of the fleet's resources, over its weight. Lowest is served first."""
    shares = [amount / total for resource, amount in tenant.used.items() if (total := fleet_total.get(resource))]
    return max(shares, default=0.0) / tenant.weight
