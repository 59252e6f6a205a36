#!lua flags=allow-oom
-- claim_sites.lua: the hosts with a driver and no agent that are due to be reconciled.
-- Args     ms (after which they are due again, should the caller die), batch
-- Returns  claim (the time at which they are now due), next_ms (until another is), sites: {name, driver settings}
--#include core
local claim, sites = digits(now + args.ms), {}
for _, name in ipairs(call('ZRANGE', K.sites_due, '-inf', now_digits, 'BYSCORE', 'LIMIT', 0, args.batch)) do
  local fields = call('HMGET', K.host .. name, 'driver_settings', 'agent', 'dead')
  if fields[1] and not fields[2] and not fields[3] then
    call('ZADD', K.sites_due, claim, name)
    sites[#sites + 1] = {name, fields[1]}
  else
    call('ZREM', K.sites_due, name)
  end
end
local first = call('ZRANGE', K.sites_due, 0, 0, 'WITHSCORES')[2]
return cjson.encode({claim = claim, sites = sites, next_ms = first and first - now or false})
