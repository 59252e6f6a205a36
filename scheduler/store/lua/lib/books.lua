-- The usage of hosts, tenants and sets. Charges stay in memory until the script finishes, so they can be undone.
--#include changes
--#include wake
--#include parse
local hosts, tenants, pools, sets = {}, {}, {}, {}

-- An account is the hash of a host, a tenant or a shared pool, with `used`: the amounts that this script has changed.
local function account(cache, prefix, name)
  local found = cache[name]
  if not found then
    found = {name = name, fields = hash(prefix .. name), used = {}}
    cache[name] = found
  end
  return found
end

local function get_host(name)
  local host = account(hosts, K.host, name)
  return host.fields.serial and host
end

local function get_tenant(name)
  return account(tenants, K.tenant, name)
end

local function get_pool(name)
  return account(pools, K.pool, name)
end

local function used(owner, resource)
  return owner.used[resource] or tonumber(owner.fields['used:' .. resource] or 0)
end

-- Labels with each value as a list. The hosts of a rack mostly have the same.
local label_sets = {}

local function decoded(labels)
  if not label_sets[labels] then
    label_sets[labels] = cjson.decode(labels)
    for key, values in pairs(label_sets[labels]) do
      if type(values) ~= 'table' then label_sets[labels][key] = {values} end
    end
  end
  return label_sets[labels]
end

local function label_values(host, key)
  if key == 'host' then return {host.name} end
  local labels = decoded(host.fields.labels)
  local values = labels[key] or decoded(host.fields.traits or '{}')[key]
  if values then return values end
  return string.sub(key, 1, 1) == '@' and {'*'} or {}
end

-- Returns this script's changes to a set's counts, by label value.
local function set_changes(set_id)
  sets[set_id] = sets[set_id] or {}
  return sets[set_id]
end

local function count_in_sets(vm, host, sign)
  for _, rule in ipairs(rules_of(vm).sets) do
    local changes = set_changes(rule.id)
    for _, value in ipairs(label_values(host, rule.by)) do changes[value] = (changes[value] or 0) + sign end
  end
end

-- sign is 1 to reserve, -1 to release.
local function charge_host(vm, host, sign)
  for resource, amount in pairs(need_of(vm)) do host.used[resource] = used(host, resource) + sign * amount end
  if vm.rules then count_in_sets(vm, host, sign) end
  if sign < 0 then wake_if_any_wait() end
end

local function charge(vm, host, sign)
  local tenant = get_tenant(vm.tenant)
  for resource, amount in pairs(need_of(vm)) do tenant.used[resource] = used(tenant, resource) + sign * amount end
  tenant.used.vms = used(tenant, 'vms') + sign
  charge_host(vm, host, sign)
end

local usage_words = {}

local function write_usage(key, owner)
  local count = 0
  for resource, amount in pairs(owner.used) do
    if amount == 0 then
      call('HDEL', key, 'used:' .. resource)
    else
      usage_words[count + 1], usage_words[count + 2], count = 'used:' .. resource, digits(amount), count + 2
    end
  end
  if count > 0 then call('HSET', key, unpack(usage_words, 1, count)) end
  return next(owner.used) ~= nil
end

finishers[#finishers + 1] = function()
  for name, host in pairs(hosts) do
    if write_usage(K.host .. name, host) then touch('h:' .. name) end
  end
  for name, tenant in pairs(tenants) do
    if write_usage(K.tenant .. name, tenant) then
      -- A tenant that nobody declared goes with its last VM.
      if tenant.used.vms == 0 and not tenant.fields.weight then bury('t:' .. name) else touch('t:' .. name) end
    end
  end
  for name, pool in pairs(pools) do
    if write_usage(K.pool .. name, pool) then touch('p:' .. name) end
  end
  for set_id, changes in pairs(sets) do
    for value, change in pairs(changes) do
      if change ~= 0 and call('HINCRBY', K.set .. set_id, value, change) == 0 then
        call('HDEL', K.set .. set_id, value)
      end
      if change < 0 and call('EXISTS', K.lots, K.ready_tenants) > 0 then bury('s:' .. set_id) end
    end
  end
end
