#!lua flags=allow-oom
-- fence.lua: record that hosts are certainly off. They are dead from now until their next heartbeat.
-- Args     names
-- Refuses  not_found (the name)
--#include liveness
for _, name in ipairs(args) do
  if call('EXISTS', K.host .. name) == 0 then return refuse('not_found', name) end
end
for _, name in ipairs(args) do
  declare_dead(name)
  call('HSET', K.host .. name, 'fenced', '1')
end
return finish({})
