-- Remembers request ids, so that a message that is delivered again has no second effect.
--#include vm
local function was_seen(request_id)
  return call('ZSCORE', K.requests, request_id) ~= false
end

local function remember(request_id)
  call('ZADD', K.requests, now_digits, request_id)
end

-- Runs `change` on the VM args.id, once for args.request, and answers with the VM as it then is.
-- `change` may return a refusal's code and detail instead, before it has written anything.
local function change_once(change)
  if was_seen(args.request .. '?') then return refuse('not_found') end
  if not was_seen(args.request) then
    local vm = load_vm(args.id)
    if not vm then
      -- A later VM of this name is not the one that was meant.
      remember(args.request .. '?')
      return refuse('not_found')
    end
    local code, detail = change(vm)
    if code then return refuse(code, detail) end
    save(vm)
    remember(args.request)
  end
  return finish({vm = read_vm(args.id)})
end
