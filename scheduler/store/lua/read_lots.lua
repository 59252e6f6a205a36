#!lua flags=no-writes
-- read_lots.lua: the front of some lots.
-- Args     for each lot: {id, how many VMs to read}
-- Returns  work as in lib/lines.lua
--#include lines
for _, item in ipairs(args) do read_line(item[1], K.parked .. item[1], item[2]) end
return cjson.encode(work)
