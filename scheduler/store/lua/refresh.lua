#!lua flags=no-writes
-- refresh.lua: what has changed since a cursor and, once that is all read, the front of the ready queues.
-- Args     epoch, cursor, floor, page, batch (how many ready VMs to read; 0 for none)
-- Returns  the feed of lib/feed.lua, with work as in lib/lines.lua
--#include feed
--#include lines
local feed = read_feed(read_entry)
if feed.caught_up and args.batch > 0 then
  local tenants = call('ZRANGE', K.ready_tenants, 0, args.batch)
  work.more = #tenants > args.batch
  local count = math.min(#tenants, args.batch)
  local left = args.batch
  for index = 1, count do
    read_line(tenants[index], K.ready .. tenants[index], math.ceil(left / (count - index + 1)))
    left = math.max(left - #work.lines[index][2], count - index)
  end
  feed.work = work
end
return cjson.encode(feed)
