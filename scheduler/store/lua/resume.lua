#!lua flags=allow-oom
-- resume.lua: let an agent whose driver does not answer send heartbeats for a host that its machine registered before.
-- Args     host, agent, run, unanswered, as for register.lua
-- Refuses  not_found; running (the other run)
--#include changes
local key = K.host .. args.host
local agent, run = unpack(call('HMGET', key, 'agent', 'agent_run'))
if agent ~= args.agent then return refuse('not_found') end
if run ~= args.run and run ~= args.unanswered then return refuse('running', run) end
call('HSET', key, 'agent_run', args.run, 'unready', '1')
touch('h:' .. args.host)
return finish({})
