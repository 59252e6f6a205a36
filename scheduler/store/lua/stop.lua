#!lua flags=allow-oom
-- stop.lua: stop a VM. It keeps its reservation; one that is pending leaves the queue.
-- Args     id, request
-- Refuses  not_found; state
-- Replay   changes nothing, even if the VM was started since
--#include reservation
--#include request
return change_once(function(vm)
  if vm.state == 'stopped' then return end
  if not TRANSITIONS[vm.state].stopped then return 'state', vm.state end
  local host = vm.host and get_host(vm.host)
  -- Nobody can have confirmed a stop on a dead host, which the sweep is about to deal with.
  if host and host.fields.dead then return 'state', 'on a dead host' end
  if vm.state == 'pending' then end_wait(vm) end
  move(vm, 'stopped', 'stopped', '')
  answer(vm)
end)
