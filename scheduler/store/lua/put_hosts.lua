#!lua
-- put_hosts.lua: add hosts, or replace their size, overcommit and labels. Their VMs and their liveness stay.
-- Args     for each host: name, size, overcommit, labels, offered
-- Returns  for each: "added", "changed" or "unchanged"
-- Replay   every host is unchanged
--#include offers
local function relabel(host, labels)
  local members = {}
  for _, vm_id in ipairs(call('SMEMBERS', K.reserved .. host.name)) do
    local rules = call('HGET', K.vm .. vm_id, 'rules')
    if rules then members[#members + 1] = {tenant = tenant_of(vm_id), rules = rules} end
  end
  for _, vm in ipairs(members) do count_in_sets(vm, host, -1) end
  host.labels = cjson.decode(labels)
  for _, vm in ipairs(members) do count_in_sets(vm, host, 1) end
  -- Rules that the new labels break were kept when their VMs were committed.
  if #members > 0 then call('HSET', K.host .. host.name, 'relabelled', now_digits) end
end

local outcomes = {}
for index, spec in ipairs(args) do
  local key, host = K.host .. spec.name, account(hosts, K.host, spec.name)
  local old = host.fields
  if old.size == spec.size and old.overcommit == spec.overcommit and old.labels == spec.labels then
    outcomes[index] = 'unchanged'
  else
    outcomes[index] = old.serial and 'changed' or 'added'
    if not old.serial then
      call('HSET', key, 'serial', call('HINCRBY', K.meta, 'serial', 1))
      call('ZADD', K.hosts, '0', spec.name)
    elseif old.labels ~= spec.labels then
      relabel(host, spec.labels)
    end
    call('HSET', key, 'size', spec.size, 'overcommit', spec.overcommit, 'labels', spec.labels)
    for resource in pairs(spec.offered) do call('HINCRBY', K.resources, resource, 1) end
    count_resources(host, -1)
    replace_limits(key, host, 'offered:', spec.offered, 0)
    touch('h:' .. spec.name)
    wake_if_any_wait()
  end
end
return finish(outcomes)
