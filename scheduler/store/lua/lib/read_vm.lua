-- A VM as callers get it: the values of VM_FIELDS, then the reason of its lot.
--#include core
local VM_FIELDS = C.vm_fields
local COLUMN = {}
for index, field in ipairs(VM_FIELDS) do COLUMN[field] = index end

local function lot_reason(lot)
  return lot and call('HGET', K.lot .. lot, 'reason') or false
end

local function read_vm(vm_id)
  local row = call('HMGET', K.vm .. vm_id, unpack(VM_FIELDS))
  if not row[COLUMN.state] then return false end
  row[#row + 1] = lot_reason(row[COLUMN.lot])
  return row
end
