#!lua flags=allow-oom
-- delete.lua: remove a VM. One that has a guest is `deleting`, and keeps its room, until its host confirms.
-- Args     id, request
-- Refuses  not_found
-- Replay   deletes nothing, so a newer VM of the same name is safe
--#include migration
--#include request
return change_once(function(vm)
  if vm.state == 'migrating' then
    cancel_migration(vm, 'delete', 'the VM was deleted')
  elseif vm.state ~= 'deleting' then
    begin_delete(vm)
  end
end)
