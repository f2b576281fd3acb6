-- Take a run off the deadlines, and make the calls that follow from it, once.
-- KEYS: deadlines
-- ARGV: run, then groups, each its length followed by the words of a Redis command
if call('ZREM', KEYS[1], ARGV[1]) == 0 then return 0 end
call_each(2)
return 1
