#!lua
-- rebuild.lua: place afresh a VM whose host is dead. Its local disk stays on the old host, and is listed there.
-- Args     id, request
-- Refuses  not_found; state
-- Replay   changes nothing
--#include migration
--#include request
return change_once(function(vm)
  local in_doubt = vm.state == 'migrating' and is_in_doubt(vm)
  local on_dead_host = vm.host and get_host(vm.host).fields.dead and vm.state ~= 'migrating' and vm.state ~= 'deleting'
  if not (in_doubt or on_dead_host) then return 'state', vm.state .. ', not on a dead host' end
  -- A shared disk goes with the VM, so only a fence makes moving it safe.
  if storage_of(vm) ~= 'local' then return 'state', vm.state .. ', and its storage is not local' end
  if vm.adopted then return 'state', 'an adopted guest, which Berth has no image of' end
  if in_doubt then end_migration(vm, false, 'the VM was rebuilt', true) end
  clear(vm, 'stop_by', 'attempts', 'error')
  recover(vm, 'rebuilding', 'shelve')
end)
