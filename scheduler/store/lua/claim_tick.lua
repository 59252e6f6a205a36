#!lua flags=allow-oom
-- claim_tick.lua: decide which of several beats sends a periodic task.
-- Args     task, queue, ms, backlog (with this many messages unread, no more are sent)
-- Returns  whether the caller should send it
--#include core
if call('LLEN', args.queue) >= args.backlog then return cjson.encode(false) end
return cjson.encode(call('SET', K.tick .. args.task, '1', 'NX', 'PX', args.ms) ~= false)
