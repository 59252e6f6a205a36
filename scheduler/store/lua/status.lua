#!lua flags=no-writes
-- status.lua: the counters behind `berth status`, at one instant.
--#include core
local vms = {}
for _, state in ipairs(C.states) do vms[state] = call('ZCARD', K.state .. state) end
return cjson.encode({now = now, vms = vms, meta = hash(K.meta), pulses = hash(K.pulses)})
