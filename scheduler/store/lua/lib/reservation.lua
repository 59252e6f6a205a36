-- Takes a reservation away from a VM.
--#include books
--#include queue
local FATES = C.fates

local function release(vm)
  charge(vm, get_host(vm.host), -1)
  call('SREM', K.reserved .. vm.host, vm.id)
  put(vm, 'host', false)
  put(vm, 'token', false)
end

-- Sends a VM to the front of the queue for a new host.
local function recover(vm, event)
  local host_name = vm.host
  release(vm)
  put(vm, 'reason', false)
  put(vm, 'recovering', '1')
  move(vm, 'pending', event, 'from ' .. host_name)
  begin_wait(vm)
end

-- Does to a VM what the death of its host calls for, and returns its fate. Doing so again changes nothing.
local function suffer_dead_host(vm, host)
  local storage = stored(vm, 'storage') or 'ephemeral'
  local fate = FATES[storage .. ' ' .. tostring(vm.state == 'stopped') .. ' ' .. tostring(host.fields.fenced ~= nil)]
  if fate == 'recover' then
    recover(vm, 'recovering')
  elseif fate == 'detach' then
    release(vm)
    put(vm, 'reason', 'detached')
    log(vm, 'detached', 'from ' .. host.name)
  elseif fate == 'lose' and vm.state ~= 'lost' then
    put(vm, 'reason', storage)
    move(vm, 'lost', 'lost', 'on ' .. host.name)
  end
  return fate
end
