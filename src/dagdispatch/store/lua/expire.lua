-- Delete a finished run, or an upload that was cut off, if its time has come.
-- KEYS: expiry, runs, run keys, the run's meta, the run's other keys
-- ARGV: run
-- Returns 1 if it was deleted. UNLINK frees the memory off the server's main thread.
local due = call('ZSCORE', KEYS[1], ARGV[1])
if not due or tonumber(due) > now() then return 0 end
call('ZREM', KEYS[1], ARGV[1])
call('ZREM', KEYS[2], ARGV[1])
local key = call('HGET', KEYS[4], 'key')
if key then call('HDEL', KEYS[3], key) end
call('UNLINK', unpack(KEYS, 4))
return 1
