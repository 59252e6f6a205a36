#!lua flags=allow-oom
-- settle.lua: deal with the VMs of hosts that have died or come back.
-- Args     batch
-- Returns  fates: how many VMs met each; more: call again
-- Replay   goes on where the last call stopped
--#include migration
local fates, budget = {}, args.batch

local function settle(vm, host)
  if vm.state == 'migrating' then
    reconsider_migration(vm)
    return 'migrating'
  end
  if host.fields.dead then return suffer_dead_host(vm, host) end
  if vm.state == 'lost' then
    put(vm, 'reason', false)
    move(vm, with_guest(vm).booted and 'running' or 'scheduled', 'found', 'on ' .. host.name)
    ring(host.name)
    return 'found'
  end
end

while budget > 0 do
  local next_host = call('HRANDFIELD', K.unsettled, 1, 'WITHVALUES')
  local name = next_host[1]
  if not name then break end
  local page = call('SSCAN', K.reserved .. name, next_host[2], 'COUNT', budget)
  for _, vm_id in ipairs(page[2]) do
    local vm = load_vm(vm_id)
    local fate = vm and settle(vm, get_host(name))
    if fate then
      fates[fate] = (fates[fate] or 0) + 1
      save(vm)
    end
  end
  if page[1] == '0' then call('HDEL', K.unsettled, name) else call('HSET', K.unsettled, name, page[1]) end
  budget = budget - 1 - #page[2]
end
local more = call('EXISTS', K.unsettled) == 1
-- Recovery is in queue order only if the pass sees all of it.
if more then wake_wanted, room_freed = false, false elseif budget < args.batch then wake_if_any_wait() end
return finish({fates = fates, more = more})
