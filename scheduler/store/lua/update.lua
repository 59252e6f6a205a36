#!lua
-- update.lua: change a VM's size, priority and metadata. A placed VM is resized where it is, or not at all.
-- Args     id, request, and the new value (false for none) of any of: need, priority, metadata
-- Refuses  not_found; no_capacity {host, resource}; over_quota resource
-- Replay   changes nothing
--#include rules
--#include queue
--#include request
local function growth(vm)
  local old, more = need_of(vm), {}
  for resource, amount in pairs(need_of(args)) do
    if amount > (old[resource] or 0) then more[resource] = amount - (old[resource] or 0) end
  end
  return more
end

return change_once(function(vm)
  local resized = args.need and args.need ~= vm.need
  local host = resized and vm.host and get_host(vm.host)
  if host then
    local more = growth(vm)
    local short, exceeded = short_resource(host, more), exceeded_quota(get_tenant(vm.tenant), more)
    if short then return 'no_capacity', {vm.host, short} end
    if exceeded then return 'over_quota', exceeded end
    charge(vm, host, -1)
  end
  local reranked = args.priority ~= nil and args.priority ~= vm.priority
  local requeued = vm.state == 'pending' and (resized or reranked)
  local gang = is_gang(vm.lot) and vm.lot
  if requeued then dequeue(vm) end
  if resized then
    put(vm, 'need', args.need)
    log(vm, 'resized', args.need)
  end
  if reranked then put(vm, 'priority', args.priority) end
  if args.metadata ~= nil then put(vm, 'metadata', args.metadata) end
  if host then charge(vm, host, 1) end
  if requeued then enqueue(vm, gang) end
end)
