#!lua flags=no-writes
-- read_members.lua: the pending VMs of some sets.
-- Args     set ids
-- Returns  work as in lib/lines.lua, where each line is a VM: {its lot or false, its row}
--#include lines
for _, set_id in ipairs(args) do
  for _, vm_id in ipairs(call('SMEMBERS', K.members .. set_id)) do
    local vm = call('HMGET', K.vm .. vm_id, 'state', 'arrival', 'lot', 'need', 'rules')
    if vm[1] == 'pending' then
      local member, tenant = vm[2] .. vm_id, tenant_of(vm_id)
      local score = call('ZSCORE', vm[3] and K.parked .. vm[3] or K.ready .. tenant, member)
      work.lines[#work.lines + 1] = {vm[3], {member, score, vm[4], vm[5]}}
      read_sets({tenant = tenant, rules = vm[5]})
    end
  end
end
return cjson.encode(work)
