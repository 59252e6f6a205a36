#!lua flags=allow-oom
-- expire.lua: fail VMs that are still pending at their deadline.
-- Args     batch
-- Returns  how many failed; call again until that is 0
--#include queue
local failed = 0
for _, vm_id in ipairs(call('ZRANGE', K.deadlines, '-inf', now_digits, 'BYSCORE', 'LIMIT', 0, args.batch)) do
  local vm = load_vm(vm_id)
  if failed < args.batch and vm and is_overdue(vm) then failed = failed + expire(vm) end
end
return finish(failed)
