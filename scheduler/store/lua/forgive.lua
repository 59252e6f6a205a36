#!lua flags=allow-oom
-- forgive.lua: give hosts that were avoided for failing their starts another chance.
--#include changes
for _, name in ipairs(call('ZRANGE', K.avoided, '-inf', now_digits, 'BYSCORE', 'LIMIT', 0, 1000)) do
  call('ZREM', K.avoided, name)
  call('HDEL', K.host .. name, 'avoided')
  touch('h:' .. name)
end
return finish(true)
