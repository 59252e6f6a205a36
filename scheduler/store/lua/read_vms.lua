#!lua flags=no-writes
-- read_vms.lua: some VMs.
-- Args     ids
-- Returns  for each, its row or false
--#include read_vm
local rows = {}
for index, vm_id in ipairs(args) do rows[index] = read_vm(vm_id) end
return cjson.encode(rows)
