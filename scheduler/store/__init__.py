"""Every Redis key and command. Each change is one Lua script in lua/, with one typed wrapper here."""

from scheduler.store.connection import Connection
from scheduler.store.hosts import HostStore
from scheduler.store.passes import PassStore
from scheduler.store.upkeep import UpkeepStore
from scheduler.store.vms import VmStore


class Store:
    def __init__(self, url: str) -> None:
        self.connection = Connection(url)
        self.hosts = HostStore(self.connection)
        self.vms = VmStore(self.connection)
        self.passes = PassStore(self.connection)
        self.upkeep = UpkeepStore(self.connection)
