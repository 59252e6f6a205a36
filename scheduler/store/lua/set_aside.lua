#!lua
-- set_aside.lua: keep a message that could not be handled, for an operator to look at.
-- Args     text, kept (how many such messages)
--#include core
call('LPUSH', K.set_aside, args.text)
call('LTRIM', K.set_aside, 0, args.kept - 1)
return cjson.encode(call('HINCRBY', K.meta, 'set_aside', 1))
