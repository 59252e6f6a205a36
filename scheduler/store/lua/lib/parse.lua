-- Reads a VM's `need` and `rules`. Most VMs of a batch share them, so each text is read once.
--#include core
local needs, rule_sets, NO_RULES = {}, {}, {sets = {}}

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
  local rules = rule_sets[vm.tenant .. vm.rules]
  if not rules then
    rules = cjson.decode(vm.rules)
    rules.sets = {}
    for _, kind in ipairs({'apart', 'together'}) do
      local rule = rules[kind]
      if rule then
        rule.kind, rule.id = kind, vm.tenant .. '/' .. kind .. '/' .. rule.set
        rules.sets[#rules.sets + 1] = rule
      end
    end
    rule_sets[vm.tenant .. vm.rules] = rules
  end
  return rules
end
