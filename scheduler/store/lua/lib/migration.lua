-- Ends migrations. A VM that migrates is reserved on `host` and on `dest`, and its tenant is charged once.
--#include reservation

-- The side that the guest is not on gives up its reservation, its token, and its copy of a disk that is not shared.
local function end_migration(vm, arrived, why)
  local source, dest = with_guest(vm).host, vm.dest
  local left, left_token = arrived and source or dest, arrived and vm.token or vm.dest_token
  charge_host(vm, get_host(left), -1)
  call('SREM', K.reserved .. left, vm.id)
  leave_behind(vm, left, left_token, vm.disk == 'local' and vm.disk_id)
  if arrived then
    put(vm, 'host', dest)
    put(vm, 'token', vm.dest_token)
    clear(vm, 'vnc_port')
    move(vm, 'running', 'migrated', 'from ' .. source .. ' to ' .. dest)
  else
    if not vm.cancel and call('SISMEMBER', K.draining, source) == 1 then
      local before = cjson.decode(call('HGET', K.drain_failures .. source, vm.id) or '[0]')
      call('HSET', K.drain_failures .. source, vm.id, cjson.encode({before[1] + 1, why}))
    end
    move(vm, 'running', 'migration_failed', 'to ' .. dest .. ': ' .. why)
  end
  local doomed = vm.cancel == 'delete'
  put(vm, 'reason', false)
  clear(vm, 'dest', 'dest_token', 'ticket', 'sending', 'source_gone', 'cancel', 'progress')
  ring(vm.host)
  tend()
  local host = get_host(vm.host)
  if doomed then
    begin_delete(vm)
  elseif host.fields.dead then
    suffer_dead_host(vm, host)
  end
end

-- Once the source may be sending, only a host can say where the guest runs. `motive` is "cancel" or "delete".
local function cancel_migration(vm, motive, why)
  if with_guest(vm).cancel ~= 'delete' then put(vm, 'cancel', motive) end
  local nobody_to_ask = motive == 'delete' and get_host(vm.host).fields.dead and get_host(vm.dest).fields.dead
  if vm.sending and not nobody_to_ask then ring(vm.host) else end_migration(vm, false, why) end
end

-- For a migrating VM, one of whose hosts has died or come back.
local function reconsider_migration(vm)
  local source, dest = get_host(with_guest(vm).host), get_host(vm.dest)
  put(vm, 'reason', false)
  if not source.fields.dead and not dest.fields.dead then return end
  if not vm.sending then return end_migration(vm, false, 'a host died') end
  if not source.fields.dead then return cancel_migration(vm, 'cancel') end
  put(vm, 'source_gone', '1')
  if not dest.fields.dead then return ring(dest.name) end
  if vm.cancel == 'delete' or fate_of(vm, source.fields.fenced and dest.fields.fenced) == 'recover' then
    return end_migration(vm, false, 'both hosts died')
  end
  put(vm, 'reason', 'both_dead')
  if storage_of(vm) == 'shared' then
    want_fence(source)
    want_fence(dest)
  end
end
