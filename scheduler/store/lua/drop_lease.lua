#!lua flags=allow-oom
-- drop_lease.lua: stop running passes, and call for another worker if work is left.
-- Args     token, more
--#include wake
if call('GET', K.placer) == args.token then call('DEL', K.placer) end
if call('DEL', K.doorbell) == 1 or args.more then wake() end
return finish(true)
