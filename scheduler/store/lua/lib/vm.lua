-- A VM's record: its fields, its log, its state, and whoever waits for it.
--#include read_vm
local TRANSITIONS = C.transitions
local replies = {}

local function load_vm(vm_id)
  local row = call('HMGET', K.vm .. vm_id, 'state', 'need', 'rules', 'priority', 'arrival', 'host', 'lot',
    'recovering', 'expires', 'waiter', 'logged')
  return row[1] and {
    id = vm_id, tenant = tenant_of(vm_id), writes = {},
    state = row[1], need = row[2], rules = row[3], priority = row[4], arrival = row[5], host = row[6], lot = row[7],
    recovering = row[8], expires = row[9], waiter = row[10], logged = row[11],
  }
end

-- For a field that load_vm leaves out because few scripts need it.
local function stored(vm, field)
  return call('HGET', K.vm .. vm.id, field)
end

-- false removes the field. Nothing is written until save.
local function put(vm, field, value)
  vm[field], vm.writes[field] = value, value
end

local function log(vm, event, detail)
  local number = tonumber(vm.logged or 0)
  vm.writes['log:' .. number % C.log_entries] = now_digits .. ' ' .. event .. ' ' .. detail
  put(vm, 'logged', digits(number + 1))
end

local function move(vm, state, event, detail)
  -- Callers check the state first, so this is a bug in a script, not a refusal.
  assert(TRANSITIONS[vm.state][state], 'no such transition')
  call('ZREM', K.state .. vm.state, vm.id)
  call('ZADD', K.state .. state, '0', vm.id)
  put(vm, 'state', state)
  put(vm, 'since', now_digits)
  log(vm, event, detail)
end

-- Tells the caller who waits for this VM how it ended up.
local function answer(vm)
  if not vm.waiter then return end
  local list = replies[vm.waiter] or {}
  replies[vm.waiter] = list
  list[#list + 1] = {vm.id, vm.state, vm.host, vm.token or false, vm.since or false, vm.reason or false,
    lot_reason(vm.lot)}
  put(vm, 'waiter', false)
end

local function save(vm)
  local set, unset = {}, {}
  for field, value in pairs(vm.writes) do
    if value then
      set[#set + 1] = field
      set[#set + 1] = value
    else
      unset[#unset + 1] = field
    end
  end
  if #unset > 0 then call('HDEL', K.vm .. vm.id, unpack(unset)) end
  if #set > 0 then call('HSET', K.vm .. vm.id, unpack(set)) end
end

finishers[#finishers + 1] = function()
  for waiter, list in pairs(replies) do
    call('RPUSH', K.reply .. waiter, cjson.encode(list))
    call('EXPIRE', K.reply .. waiter, '60')
  end
end
