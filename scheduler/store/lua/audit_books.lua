#!lua flags=no-writes
-- audit_books.lua: changed hosts, each with the VMs reserved on it, and on the last page some more hashes.
-- Whoever has read every page holds all the books as they were at the instant of the last.
-- Args     epoch, cursor, floor, page, hashes (keys)
-- Returns  the feed of lib/feed.lua, with hashes
--#include feed
local feed = read_feed(function(entry)
  if string.sub(entry, 1, 2) ~= 'h:' then return false end
  local name, vms = string.sub(entry, 3), {}
  for index, vm_id in ipairs(call('SMEMBERS', K.reserved .. name)) do
    vms[index] = {vm_id, unpack(call('HMGET', K.vm .. vm_id, 'need', 'rules', 'dest'))}
  end
  return {call('HGETALL', K.host .. name), vms}
end)
if feed.caught_up then
  feed.hashes = {}
  for index, key in ipairs(args.hashes) do feed.hashes[index] = hash(key) end
end
return cjson.encode(feed)
