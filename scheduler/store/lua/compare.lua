#!lua flags=no-writes
-- compare.lua: how stored VMs differ from requests.
-- Args     for each: {id, spec fields}
-- Returns  for each: the names of the fields that differ; false if there is no such VM, or it is being deleted
--#include asked
local differences = {}
for index, item in ipairs(args) do
  local asked, fields = as_asked(item[1]), {}
  for _, field in ipairs(C.spec_fields) do
    if asked[field] ~= item[2][field] then fields[#fields + 1] = field end
  end
  differences[index] = asked.state ~= nil and asked.state ~= 'deleting' and fields
end
return cjson.encode(differences)
