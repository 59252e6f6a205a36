#!lua
-- put_holds.lua: end some holds and begin others.
-- Args     ended: lot ids; begun: JSON of each hold
-- Replay   harmless; a hold is begun only for a VM that still waits in its lot, on a host that has none
--#include changes
--#include wake
for _, lot in ipairs(args.ended) do
  if call('HDEL', K.holds, lot) == 1 then
    -- The lot waits again before its next hold, so that others get a turn.
    call('HSET', K.lot .. lot, 'hold_ended', now_digits)
    touch('l:' .. lot)
    wake()
  end
end
local taken = {}
for _, text in ipairs(call('HVALS', K.holds)) do taken[cjson.decode(text).host] = true end
for _, text in ipairs(args.begun) do
  local hold = cjson.decode(text)
  if not taken[hold.host] and call('HGET', K.vm .. hold.vm, 'lot') == hold.lot then
    call('HSETNX', K.holds, hold.lot, text)
  end
end
touch('holds')
return finish(true)
