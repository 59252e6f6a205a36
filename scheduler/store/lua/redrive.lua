#!lua flags=allow-oom
-- redrive.lua: ask for a pass if any VM waits, in case a wake-up was lost or a worker died with it.
-- Returns  whether a worker is running passes
--#include wake
wake_if_any_wait()
return finish(call('EXISTS', K.placer) == 1)
