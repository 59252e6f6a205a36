#!lua flags=no-writes
-- count_ahead.lua: how many of a tenant's VMs in some queues are ahead of one VM.
-- Args     queues (their keys), and the VM's score and arrival
-- Returns  the number
--#include core
local function precedes(member)
  return tonumber(string.sub(member, 1, 12), 16) < args.arrival
end

local ahead = 0
for _, key in ipairs(args.queues) do
  local low, high = call('ZCOUNT', key, '-inf', '(' .. args.score), call('ZCOUNT', key, '-inf', args.score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if precedes(call('ZRANGE', key, middle, middle)[1]) then low = middle + 1 else high = middle end
  end
  ahead = ahead + low
end
return cjson.encode(ahead)
