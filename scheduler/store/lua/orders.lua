#!lua flags=allow-oom
-- orders.lua: what a host should have.
-- Args     host, run, tokens (of guests that the caller cannot account for)
-- Returns  now, installation, host (its hash), vms: id -> hash, images: name -> JSON, leftovers: token -> JSON,
--          pool_leftovers: disk id -> VM id, retired: those of the tokens that are
-- Refuses  not_found; superseded
--#include agent
local host, refusal = callers_host()
if not host then return refuse(refusal) end
local installation = call('HGET', K.meta, 'installation')
if not installation then
  installation = string.sub(redis.sha1hex(clock[1] .. clock[2] .. args.host), 1, 16)
  call('HSET', K.meta, 'installation', installation)
end

local vms, images, retired = {}, {}, {}
for _, vm_id in ipairs(call('SMEMBERS', K.reserved .. args.host)) do
  local fields = hash(K.vm .. vm_id)
  for number = 0, C.log_entries - 1 do fields['log:' .. number] = nil end
  fields.metadata = nil
  if fields.state ~= 'scheduled' and fields.state ~= 'migrating' then fields.user_data = nil end
  if fields.image then images[fields.image] = images[fields.image] or call('HGET', K.images, fields.image) end
  vms[vm_id] = fields
end
for _, token in ipairs(args.tokens) do
  if call('ZSCORE', K.retired .. args.host, token) then retired[#retired + 1] = token end
end
return cjson.encode({now = now, installation = installation, host = host.fields, vms = vms, images = images,
  leftovers = hash(K.leftovers .. args.host), retired = retired,
  pool_leftovers = host.fields.pool and hash(K.pool_leftovers .. host.fields.pool) or {}})
