-- A VM's hash, with its size and rules as they were asked for.
--#include core
local function as_asked(vm_id)
  local fields = hash(K.vm .. vm_id)
  fields.need = fields.next_need or fields.need
  if fields.asked_rules then fields.rules = fields.asked_rules ~= '' and fields.asked_rules or nil end
  return fields
end
