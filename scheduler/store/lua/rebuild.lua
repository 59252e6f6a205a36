#!lua
-- rebuild.lua: place a lost VM afresh. Its local disk stays on the old host, and is listed there.
-- Args     id, request
-- Refuses  not_found; state
-- Replay   changes nothing
--#include reservation
--#include request
return change_once(function(vm)
  if vm.state ~= 'lost' then return 'state', vm.state end
  -- A shared disk goes with the VM, so only a fence makes moving it safe.
  if storage_of(vm) ~= 'local' then return 'state', 'waiting for its host to be fenced' end
  if vm.adopted then return 'state', 'an adopted guest, which Berth has no image of' end
  clear(vm, 'stop_by')
  recover(vm, 'rebuilding', 'shelve')
end)
