-- Replace or remove a schedule, if it is still as the caller read it.
-- KEYS: schedules, their due times, the new graph, the old graph
-- ARGV: name, the schedule as read or '', the new one or '', when that is next due, then calls
--   to make along with it
-- Returns 1 if the schedule is now the new one, and 0 if someone else has changed it.
local schedules, due, graph, old_graph = unpack(KEYS)
local name, expected, new, when = unpack(ARGV, 1, 4)

local current = call('HGET', schedules, name) or ''
if current ~= expected then return current == new and 1 or 0 end
if new == '' then
  call('HDEL', schedules, name)
  call('ZREM', due, name)
else
  call('HSET', schedules, name, new)
  call('ZADD', due, when, name)
  call('PERSIST', graph)
end
if old_graph ~= graph then call('UNLINK', old_graph) end
call_each(5)
return 1
