-- Changes what a host, tenant or pool has to give out.
--#include books
-- `prefix` is "offered:" or "quota:". `default` is the limit for a resource that is not listed.
local function replace_limits(key, owner, prefix, limits, default)
  local usage = {}
  for field, value in pairs(owner.fields) do
    if string.sub(field, 1, #prefix) == prefix or string.sub(field, 1, 10) == 'tolerated:' then
      call('HDEL', key, field)
    elseif string.sub(field, 1, 5) == 'used:' then
      usage[string.sub(field, 6)] = value
    end
  end
  for resource, amount in pairs(limits) do call('HSET', key, prefix .. resource, digits(amount)) end
  -- VMs stay when a limit is lowered; this tells `berth check` that no commit caused the excess.
  for resource, amount in pairs(usage) do
    if tonumber(amount) > (limits[resource] or default) then call('HSET', key, 'tolerated:' .. resource, amount) end
  end
end

local function leave_pool(name, fields)
  local pool = fields.pool or fields.local_pool
  if pool then
    call('SREM', K.pool_hosts .. pool, name)
    call('HDEL', K.host .. name, 'pool', 'local_pool')
  end
end

local function count_resources(host, sign)
  for field in pairs(host.fields) do
    local resource = string.match(field, '^offered:(.*)')
    if resource and call('HINCRBY', K.resources, resource, sign) == 0 then call('HDEL', K.resources, resource) end
  end
end
