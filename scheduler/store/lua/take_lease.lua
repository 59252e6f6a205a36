#!lua flags=allow-oom
-- take_lease.lua: become the worker that runs passes. The lease only saves wasted work; nothing rests on it.
-- Args     token, ms, policy
-- Returns  whether the lease is the caller's
--#include core
if not call('SET', K.placer, args.token, 'NX', 'PX', args.ms) then
  return cjson.encode(call('GET', K.placer) == args.token)
end
call('DEL', K.doorbell)
call('HSET', K.meta, 'policy', args.policy)
return cjson.encode(true)
