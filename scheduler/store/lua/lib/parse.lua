-- Reads a VM's `need` and `rules`. Most VMs of a batch share them, so each text is read once.
--#include core
local needs, rule_sets = {}, {}
local NO_RULES, SET_KINDS = {sets = {}}, {'apart', 'together'}

local function need_of(vm)
  local need = needs[vm.need]
  if not need then
    need = {}
    for resource, amount in string.gmatch(vm.need, '([^=,]+)=(%d+)') do need[resource] = tonumber(amount) end
    needs[vm.need] = need
  end
  return need
end

-- Returns the decoded rules, with `sets`: a list of the apart and together rules, each with `kind` and `id`.
local function rules_of(vm)
  if not vm.rules then return NO_RULES end
  local known = rule_sets[vm.tenant] or {}
  rule_sets[vm.tenant] = known
  local rules = known[vm.rules]
  if not rules then
    rules = cjson.decode(vm.rules)
    rules.sets = {}
    for _, kind in ipairs(SET_KINDS) do
      local rule = rules[kind]
      if rule then
        rule.kind, rule.id = kind, vm.tenant .. '/' .. kind .. '/' .. rule.set
        rules.sets[#rules.sets + 1] = rule
      end
    end
    known[vm.rules] = rules
  end
  return rules
end
