-- Reads the log of changes, from args.epoch and args.cursor, at most args.page entries.
--#include core
local function read_lot(lot)
  local head = call('ZRANGE', K.parked .. lot, 0, 0, 'WITHSCORES')
  return head[1] ~= nil and {call('HGETALL', K.lot .. lot), call('ZCARD', K.parked .. lot), head[1], head[2],
    call('HGET', K.vm .. string.sub(head[1], 13), 'since') or now_digits}
end

local function read_entry(entry)
  local kind, name = string.sub(entry, 1, 2), string.sub(entry, 3)
  if kind == 'h:' then return call('HGETALL', K.host .. name) end
  if kind == 't:' then return call('HGETALL', K.tenant .. name) end
  if kind == 'p:' then return call('HGETALL', K.pool .. name) end
  if kind == 'l:' then return read_lot(name) end
  if entry == 'holds' then return call('HVALS', K.holds) end
  return entry == 'mix' and call('GET', K.mix)
end

local function read_feed(read)
  local meta = call('HMGET', K.meta, 'epoch', 'change', 'floor', 'guard', 'policy')
  local epoch, latest, floor, cursor = meta[1] or '', tonumber(meta[2] or 0), tonumber(meta[3] or 0), args.cursor
  -- While a reader is paging, only a floor that has risen meanwhile can hide something from it.
  local restarted = epoch ~= args.epoch or cursor > latest or (cursor < floor and floor ~= args.floor)
  if restarted then cursor = 0 end
  local feed = {epoch = epoch, floor = floor, cursor = latest, restarted = restarted, caught_up = true, entries = {},
    now = now, guard = meta[4], policy = meta[5]}
  if cursor < latest then
    local page = call('ZRANGE', K.changes, '(' .. digits(cursor), '+inf', 'BYSCORE', 'LIMIT', 0, args.page, 'WITHSCORES')
    for index = 1, #page, 2 do feed.entries[(index + 1) / 2] = {page[index], read(page[index])} end
    if #page == 2 * args.page then
      feed.cursor = tonumber(page[#page])
      feed.caught_up = feed.cursor == latest
    end
  end
  return feed
end
