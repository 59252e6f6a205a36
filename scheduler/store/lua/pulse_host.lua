#!lua flags=allow-oom
-- pulse_host.lua: an agent's heartbeat in the common case. A fleet sends a thousand a second, so it includes little.
-- Args     host, run
-- Returns  version (of the host's orders), timeout_ms, and ailing: heartbeat.lua must be called instead
-- Refuses  not_found; superseded
--#include core
local fields = call('HMGET', K.host .. args.host, 'agent_run', 'version', 'late', 'dead')
if fields[1] ~= args.run then return refuse(fields[1] and 'superseded' or 'not_found') end
local ailing = (fields[3] or fields[4]) and true
if not ailing then call('ZADD', K.heartbeats, now_digits, args.host) end
return cjson.encode({version = fields[2], ailing = ailing, timeout_ms = call('HGET', K.meta, 'timeout')})
