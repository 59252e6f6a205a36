#!lua flags=no-writes
-- read_hosts.lua: some hosts.
-- Args     names
-- Returns  guard, holds, and hosts: for each, {its hash, how many VMs it holds, its last heartbeat, its kept disks}
--#include core
local rows = {}
for index, name in ipairs(args) do
  rows[index] = {call('HGETALL', K.host .. name), call('SCARD', K.reserved .. name),
    call('ZSCORE', K.heartbeats, name) or call('ZSCORE', K.late, name), hash(K.shelved .. name)}
end
return cjson.encode({guard = call('HGET', K.meta, 'guard'), holds = call('HVALS', K.holds), hosts = rows})
