#!lua flags=allow-oom
-- probe.lua: send a task to each of some queues, unless the last one is still there.
-- Args     queues, task
-- Returns  the pulses
--#include wake
for _, queue in ipairs(args.queues) do send_task(queue, args.task) end
return cjson.encode(hash(K.pulses))
