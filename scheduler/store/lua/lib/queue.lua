-- Every pending VM is in one queue: its tenant's ready queue, or a lot.
--#include changes
--#include parse
--#include wake
--#include vm
local changed_lots, ready_tenants = {}, {}

local function new_arrival(count)
  return call('HINCRBY', K.meta, 'arrival', count) - count + 1
end

local function arrival_digits(number)
  return string.format('%012x', number)
end

local function urgency(vm)
  if not vm.priority and not vm.recovering then return '0' end
  return digits(0 - (vm.priority or 0) - (vm.recovering and C.recovery_urgency or 0))
end

local function is_gang(lot)
  return lot and string.sub(lot, 1, #C.gang_prefix) == C.gang_prefix
end

local function enqueue(vm, lot)
  if lot then
    if not changed_lots[lot] and call('SADD', K.lots, lot) == 1 then
      call('HSET', K.lot .. lot, 'tenant', vm.tenant, 'need', vm.need)
      if vm.rules then call('HSET', K.lot .. lot, 'rules', vm.rules) end
      if is_gang(lot) then call('HSET', K.lot .. lot, 'gang', '1') end
    end
    changed_lots[lot] = true
    put(vm, 'lot', lot)
  else
    ready_tenants[vm.tenant] = ready_tenants[vm.tenant] or 'joined'
  end
  call('ZADD', lot and K.parked .. lot or K.ready .. vm.tenant, urgency(vm), vm.arrival .. vm.id)
  if not lot or is_gang(lot) then wake() end
end

local function dequeue(vm)
  local lot = vm.lot
  call('ZREM', lot and K.parked .. lot or K.ready .. vm.tenant, vm.arrival .. vm.id)
  if not lot then
    ready_tenants[vm.tenant] = 'served'
    return
  end
  changed_lots[lot] = true
  put(vm, 'lot', false)
  local hold = call('HGET', K.holds, lot)
  if hold and cjson.decode(hold).vm == vm.id then
    call('HDEL', K.holds, lot)
    touch('holds')
    wake_if_any_wait()
  end
  -- What is left of a gang may fit.
  if is_gang(lot) then wake_if_any_wait() end
end

-- Starts a VM's wait. Its state is the caller's business.
local function begin_wait(vm, lot, deadline_ms)
  if deadline_ms then
    put(vm, 'expires', digits(now + deadline_ms))
    call('ZADD', K.deadlines, vm.expires, vm.id)
  end
  enqueue(vm, lot)
end

-- Keeps quota for a VM from the death of its host until it is placed again. sign is 1 or -1.
local function promise_quota(vm, sign)
  local key = K.tenant .. vm.tenant
  local function add(resource, amount)
    local field = 'recovering:' .. resource
    if call('HINCRBY', key, field, digits(sign * amount)) == 0 then call('HDEL', key, field) end
  end
  for resource, amount in pairs(need_of(vm)) do add(resource, amount) end
  add('vms', 1)
  bury('t:' .. vm.tenant)
  wake_if_any_wait()
end

local function end_wait(vm)
  dequeue(vm)
  if vm.recovering then
    promise_quota(vm, -1)
    put(vm, 'recovering', false)
  end
  if vm.expires then
    call('ZREM', K.deadlines, vm.id)
    put(vm, 'expires', false)
  end
end

local function queue_ids(key)
  local ids = call('ZRANGE', key, 0, -1)
  for index, member in ipairs(ids) do ids[index] = string.sub(member, 13) end
  return ids
end

local function is_overdue(vm)
  return vm.expires and tonumber(vm.expires) <= now
end

-- Fails a VM that has passed its deadline, and with it the rest of its gang. Returns how many failed.
local function expire(vm)
  local ids = is_gang(vm.lot) and queue_ids(K.parked .. vm.lot) or {vm.id}
  for _, vm_id in ipairs(ids) do
    local member = load_vm(vm_id)
    put(member, 'reason', is_overdue(member) and 'deadline' or 'gang_deadline')
    end_wait(member)
    move(member, 'failed', 'failed', 'deadline passed')
    answer(member)
    save(member)
  end
  return #ids
end

finishers[#finishers + 1] = function()
  for lot in pairs(changed_lots) do
    if call('EXISTS', K.parked .. lot) == 1 then
      touch('l:' .. lot)
    else
      call('DEL', K.lot .. lot)
      call('SREM', K.lots, lot)
      bury('l:' .. lot)
    end
  end
  for tenant, how in pairs(ready_tenants) do
    if call('EXISTS', K.ready .. tenant) == 0 then
      call('ZREM', K.ready_tenants, tenant)
    elseif how == 'served' then
      call('ZADD', K.ready_tenants, now_digits, tenant)
    else
      call('ZADD', K.ready_tenants, 'NX', '0', tenant)
    end
  end
end
