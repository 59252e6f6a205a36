#!lua flags=allow-oom
-- stop.lua: stop a VM. It keeps its reservation; one that is pending leaves the queue.
-- Args     id, request, grace_ms (how long a guest has to shut down before it is forced off)
-- Refuses  not_found; state
-- Replay   changes nothing, even if the VM was started since
--#include migration
--#include request
return change_once(function(vm)
  if vm.state == 'stopped' then return end
  if vm.state == 'failed' or vm.state == 'lost' or vm.state == 'deleting' then return 'state', vm.state end
  local host = vm.host and get_host(vm.host)
  if host and host.fields.driver and with_guest(vm).booted then
    if not vm.stop_by then log(vm, 'stopping', '') end
    put(vm, 'stop_by', digits(math.min(now + args.grace_ms, tonumber(vm.stop_by) or math.huge)))
    clear(vm, 'start_again')
    ring(host.name)
    if vm.state == 'migrating' then cancel_migration(vm, 'cancel', 'the VM was stopped') end
    return
  end
  -- Nobody can have confirmed a stop on a dead host, which the sweep is about to deal with.
  if host and host.fields.dead then return 'state', 'on a dead host' end
  if vm.state == 'pending' then end_wait(vm) end
  if host and host.fields.driver then
    note_off(vm)
    put(vm, 'reason', false)
    ring(host.name)
  end
  move(vm, 'stopped', 'stopped', '')
  answer(vm)
end)
