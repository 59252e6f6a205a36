#!lua flags=allow-oom
-- cancel_migration.lua: call off a VM's migration. It may be too late.
-- Args     id, request
-- Refuses  not_found
-- Replay   changes nothing
--#include migration
--#include request
return change_once(function(vm)
  if vm.state == 'migrating' then cancel_migration(vm, 'cancel', 'it was cancelled') end
end)
