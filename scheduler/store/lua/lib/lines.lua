-- Reads the front of queues, with the counts of the sets that those VMs belong to.
--#include parse
local work = {lines = {}, sets = {}, set_sizes = {}, waiters = false}

local function read_sets(vm)
  for _, rule in ipairs(rules_of(vm).sets) do
    if not work.sets[rule.id] then
      work.sets[rule.id] = call('HGETALL', K.set .. rule.id)
      if rule.kind == 'together' and #work.sets[rule.id] == 0 then
        work.set_sizes[rule.id] = call('SCARD', K.members .. rule.id)
      end
    end
  end
end

-- Adds {owner, rows, the member and score of the first VM left unread} to work.lines.
local function read_line(owner, key, count)
  local front, rows, last_rules = call('ZRANGE', key, 0, count, 'WITHSCORES'), {}, nil
  for index = 1, math.min(#front, 2 * count), 2 do
    local vm_id = string.sub(front[index], 13)
    local fields = call('HMGET', K.vm .. vm_id, 'need', 'rules', 'waiter')
    if fields[1] then rows[#rows + 1] = {front[index], front[index + 1], fields[1], fields[2]} end
    if fields[2] and fields[2] ~= last_rules then read_sets({tenant = tenant_of(vm_id), rules = fields[2]}) end
    last_rules = fields[2]
    if fields[3] then work.waiters = true end
  end
  work.lines[#work.lines + 1] = {owner, rows, front[2 * count + 1] or false, front[2 * count + 2] or false}
end
