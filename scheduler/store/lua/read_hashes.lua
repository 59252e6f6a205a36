#!lua flags=no-writes
-- read_hashes.lua: whole hashes, less any user data.
-- Args     keys
--#include core
local hashes = {}
for index, key in ipairs(args) do
  hashes[index] = hash(key)
  hashes[index].user_data = nil
end
return cjson.encode(hashes)
