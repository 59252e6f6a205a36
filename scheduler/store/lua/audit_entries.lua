#!lua flags=no-writes
-- audit_entries.lua: records, each with one entry of an index, as they are at one instant.
-- Args     for each: {the record's key, the index's key, the member}
-- Returns  for each: {the record's hash, the member's score (0 in a plain set) or false}
--#include core
local rows = {}
for index, item in ipairs(args) do
  local key, member, score = item[2], item[3], false
  local kind = call('TYPE', key).ok
  if kind == 'zset' then
    score = call('ZSCORE', key, member)
  elseif kind == 'hash' then
    score = call('HGET', key, member)
  elseif kind == 'set' then
    score = call('SISMEMBER', key, member) == 1 and '0'
  end
  rows[index] = {hash(item[1]), score}
end
return cjson.encode(rows)
