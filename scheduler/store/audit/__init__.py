"""`berth check`: audits invariants 1 to 4 from the raw records, without stopping a live system.

Scans only produce suspects. Each is read again atomically, and counts only if it is still wrong then.
"""

from collections import defaultdict

from scheduler.models.records import CheckReport
from scheduler.store import keys
from scheduler.store.audit.books import audit_books
from scheduler.store.audit.indexes import audit_indexes
from scheduler.store.connection import Connection


def audit(connection: Connection) -> CheckReport:
    by_prefix = defaultdict(set)
    for page in connection.scan("SCAN", "MATCH", keys.PREFIX + "*"):
        for key in map(bytes.decode, page):
            by_prefix[key[: key.find(":", len(keys.PREFIX)) + 1] or key].add(key)
    report = CheckReport()
    audit_indexes(connection, by_prefix, report)
    audit_books(connection, by_prefix, report)
    return report
