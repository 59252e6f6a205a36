#!lua
-- start.lua: start a stopped or failed VM, on its host if it has one, else through the queue.
-- Args     id, request
-- Refuses  not_found; state
-- Replay   changes nothing, even if the VM was stopped since
--#include reservation
--#include request
return change_once(function(vm)
  if vm.state == 'lost' or vm.state == 'deleting' then return 'state', vm.state end
  -- The guest may have been asked to shut down already, so it is started again once it has.
  if with_guest(vm).stop_by then put(vm, 'start_again', '1') end
  if vm.state ~= 'stopped' and vm.state ~= 'failed' then return end
  local host = vm.host and get_host(vm.host)
  if host and host.fields.dead then suffer_dead_host(vm, host) end
  put(vm, 'reason', false)
  clear(vm, 'attempts', 'crashes', 'error')
  if vm.host then
    move(vm, 'scheduled', 'started', 'on ' .. vm.host)
    ring(vm.host)
    if host.fields.dead then suffer_dead_host(vm, host) end
  else
    put(vm, 'arrival', arrival_digits(new_arrival(1)))
    move(vm, 'pending', 'started', '')
    begin_wait(vm, nil, stored(vm, 'deadline_ms'))
  end
end)
