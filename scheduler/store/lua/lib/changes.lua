-- What views must read again: "h:HOST", "t:TENANT", "p:POOL", "l:LOT", "s:SET", "holds" or "mix".
--#include core
local KEPT_TOMBSTONES = 20000
local touched, touched_count, buried = {}, 0, {}

local function touch(entry)
  if not touched[entry] then
    touched[entry], touched_count = true, touched_count + 1
  end
end

-- For something that may no longer exist, so that its entry is trimmed in time.
local function bury(entry)
  touch(entry)
  buried[entry] = true
end

local function trim_tombstones(count)
  local homes = {h = K.host, t = K.tenant, l = K.lot}
  local floor = tonumber(call('HGET', K.meta, 'floor') or 0)
  for _, entry in ipairs(call('LPOP', K.tombstones, count)) do
    local home, number = homes[string.sub(entry, 1, 1)], call('ZSCORE', K.changes, entry)
    if number and not (home and call('EXISTS', home .. string.sub(entry, 3)) == 1) then
      call('ZREM', K.changes, entry)
      floor = math.max(floor, tonumber(number))
    end
  end
  -- A view whose cursor is below the floor has missed a removal, and starts afresh.
  call('HSET', K.meta, 'floor', digits(floor))
end

finishers[#finishers + 1] = function()
  if touched_count == 0 then return end
  local number = call('HINCRBY', K.meta, 'change', touched_count) - touched_count
  if number == 0 then call('HSET', K.meta, 'epoch', clock[1] .. '.' .. clock[2]) end
  local tombstones = 0
  for entry in pairs(buried) do
    tombstones = call('RPUSH', K.tombstones, entry)
  end
  if tombstones > KEPT_TOMBSTONES then trim_tombstones(tombstones - KEPT_TOMBSTONES) end
  for entry in pairs(touched) do
    number = number + 1
    call('ZADD', K.changes, digits(number), entry)
  end
end
