-- Delete a finished run, or an upload that was cut off, if its time has come.
-- KEYS: expiry, runs, run keys, the run's meta, the run's other keys
-- ARGV: run, and when: 'due'; or 'upload', at once, unless it has become a run
-- Returns 1 if it was deleted. UNLINK frees the memory off the server's main thread.
if ARGV[2] == 'upload' then
  if call('EXISTS', KEYS[4]) == 1 then return 0 end
else
  local due = call('ZSCORE', KEYS[1], ARGV[1])
  if not due or tonumber(due) > now() then return 0 end
end
call('ZREM', KEYS[1], ARGV[1])
call('ZREM', KEYS[2], ARGV[1])
local key, history = unpack(call('HMGET', KEYS[4], 'key', 'history'))
if history then call('LREM', history, 0, ARGV[1]) end
if key then call('HDEL', KEYS[3], key) end
call('UNLINK', unpack(KEYS, 4))
return 1
