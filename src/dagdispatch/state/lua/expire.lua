-- Delete a finished run, or an upload that was cut off.
-- KEYS: expiry, runs, run keys, deleted, the owners of blobs, the index, the run's meta, the run's
--   other keys
-- ARGV: run, and when: 'due'; 'now', if it has ended; or 'upload', unless it has become a run
-- Returns 1 if it was deleted. UNLINK frees the memory off the server's main thread.
local expiry, runs, keys, deleted, owners, index, meta = unpack(KEYS)
local run, when = unpack(ARGV)
local due, time = call('ZSCORE', expiry, run), now()
if when == 'upload' then
  if call('EXISTS', meta) == 1 then return 0 end
elseif not due or (when == 'due' and tonumber(due) > time) then
  return 0
end

call('ZREM', expiry, run)
if call('ZREM', runs, run) == 1 then
  -- Workers remove a run's folder when they see it here, for a week.
  call('ZADD', deleted, time, run)
  call('ZREMRANGEBYSCORE', deleted, '-inf', time - 7 * 86400)
  call('EXPIRE', deleted, 7 * 86400)
end
local key, history, place, terms = unpack(call('HMGET', meta, 'key', 'history', 'place', 'terms'))
for term in string.gmatch(place and terms .. ' success failed cancelled late' or '', '%S+') do
  call('ZREM', index, term .. ':' .. place)
end
for resumers in string.gmatch(call('HGET', meta, 'resumes') or '', '[^\n]+') do
  call('SREM', resumers, run)
end
if history then call('LREM', history, 0, run) end
if key then call('HDEL', keys, key) end
call('UNLINK', unpack(KEYS, 7))
call('ZADD', owners, 'XX', 0, meta)
return 1
