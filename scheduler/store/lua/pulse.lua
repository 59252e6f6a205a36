#!lua flags=allow-oom
-- pulse.lua: note that a process is making progress.
-- Args     its name
--#include core
return cjson.encode(call('HSET', K.pulses, args, now_digits))
