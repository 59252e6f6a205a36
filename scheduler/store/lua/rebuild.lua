#!lua
-- rebuild.lua: give up on the disk of a lost VM, and place it afresh.
-- Args     id, request
-- Refuses  not_found; state
-- Replay   changes nothing
--#include reservation
--#include request
return change_once(function(vm)
  if vm.state ~= 'lost' then return 'state', vm.state end
  -- A shared disk goes with the VM, so only a fence makes moving it safe.
  if stored(vm, 'reason') ~= 'local' then return 'state', 'waiting for its host to be fenced' end
  recover(vm, 'rebuilding')
end)
