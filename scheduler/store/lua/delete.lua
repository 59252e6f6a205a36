#!lua flags=allow-oom
-- delete.lua: remove a VM and free what it holds.
-- Args     id, request
-- Refuses  not_found
-- Replay   deletes nothing, so a newer VM of the same name is safe
--#include reservation
--#include request
return change_once(function(vm)
  if vm.state == 'pending' then end_wait(vm) end
  if vm.host then release(vm) end
  for _, rule in ipairs(rules_of(vm).sets) do
    call('SREM', K.members .. rule.id, vm.id)
    if call('EXISTS', K.members .. rule.id) == 0 then call('HDEL', K.set_labels, rule.id) end
  end
  erase(vm)
end)
