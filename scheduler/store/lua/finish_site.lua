#!lua flags=allow-oom
-- finish_site.lua: say when a site is next due, unless its orders have changed since it was claimed.
-- Args     name, claim, ms (false for not until they change)
--#include core
if call('ZSCORE', K.sites_due, args.name) == args.claim then
  if args.ms then call('ZADD', K.sites_due, digits(now + args.ms), args.name) else call('ZREM', K.sites_due, args.name) end
end
return cjson.encode(true)
