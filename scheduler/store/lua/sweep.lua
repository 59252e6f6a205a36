#!lua flags=allow-oom
-- sweep.lua: find hosts that have fallen silent. Its work grows with those, not with the fleet.
-- Args     timeout_ms, outage_ms (a longer gap between sweeps is an outage), server (changes when Redis restarts), batch
-- Returns  dead: the hosts it declared dead; guard: "raised", "lifted" or false; grace; more: call again
-- Replay   any number of sweeps, at any time, come to the same result
--#include liveness
--#include wake
local meta = call('HMGET', K.meta, 'swept', 'grace', 'guard', 'server')
local swept, grace, guard = tonumber(meta[1] or 0), tonumber(meta[2] or 0), meta[3] ~= false
local outcome = {dead = {}, guard = false, more = false}

local function within(key, from, to)
  local page = call('ZRANGE', key, from, to, 'BYSCORE', 'LIMIT', 0, args.batch, 'WITHSCORES')
  outcome.more = outcome.more or #page == 2 * args.batch
  return page
end

local function give_full_timeout()
  grace = now
  call('HSET', K.meta, 'grace', now_digits)
end

-- Silence while nobody was listening, or by a clock that jumped, says nothing about a host.
outcome.grace = now < swept or now - swept > args.outage_ms or meta[4] ~= args.server
if outcome.grace then give_full_timeout() end
call('HSET', K.meta, 'swept', now_digits, 'server', args.server, 'timeout', args.timeout_ms)

for _, key in ipairs({K.heartbeats, K.late}) do
  local from_the_future = within(key, '(' .. now_digits, '+inf')
  for index = 1, #from_the_future, 2 do call('ZADD', key, now_digits, from_the_future[index]) end
end

local late_since = now - math.floor(args.timeout_ms / 2)
if grace <= late_since then
  local page = within(K.heartbeats, '-inf', digits(late_since))
  for index = 1, #page, 2 do
    local name = page[index]
    call('ZREM', K.heartbeats, name)
    call('ZADD', K.late, page[index + 1], name)
    call('HSET', K.host .. name, 'late', '1')
    touch('h:' .. name)
  end
end
-- The guard must see every late host before anyone is declared dead.
if outcome.more then return finish(outcome) end

local late = call('ZCARD', K.late)
local mass_failure = late >= C.mass_failure_hosts and late > call('ZCARD', K.heartbeats)
if mass_failure and not guard then
  call('HSET', K.meta, 'guard', '1')
  outcome.guard = 'raised'
elseif guard and not mass_failure then
  call('HDEL', K.meta, 'guard')
  give_full_timeout()
  wake_if_any_wait()
  outcome.guard = 'lifted'
end

if not mass_failure and grace <= now - args.timeout_ms then
  local page = within(K.late, '-inf', digits(now - args.timeout_ms))
  for index = 1, #page, 2 do
    declare_dead(page[index])
    outcome.dead[#outcome.dead + 1] = page[index]
  end
end
return finish(outcome)
