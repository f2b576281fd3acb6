-- Turn uploaded tasks into a run, once.
-- KEYS: inbox, runs, active, expiry, run keys, the run's meta, the run's tasks, the graph's history,
--   the index, deadlines
-- ARGV: run, number of tasks, its key or '', the graph's fingerprint, the time, seconds that the
--   history lasts, then fields and values of the run's meta
-- Returns the run that stands for this submit and its fingerprint, or nil if tasks are missing.
-- Emits `submitted`.
local inbox, runs, active, expiry, keys, meta, tasks, history, index, deadlines = unpack(KEYS)
local run, size, key, fingerprint, time, lasts = unpack(ARGV, 1, 6)

if call('EXISTS', meta) == 1 then return {run, fingerprint} end
local earlier = key ~= '' and call('HGET', keys, key)
if earlier then return {string.match(earlier, '^(.-) (.*)$')} end
if call('HLEN', tasks) ~= tonumber(size) then return nil end

call('HSET', meta, 'history', history, unpack(ARGV, 7))
if key ~= '' then call('HSET', keys, key, run .. ' ' .. fingerprint) end
call('ZADD', runs, time, run)
local place, terms, alarm = unpack(call('HMGET', meta, 'place', 'terms', 'alarm'))
for term in string.gmatch(terms, '%S+') do call('ZADD', index, 0, term .. ':' .. place) end
if alarm then call('ZADD', deadlines, alarm, run) end
for resumers in string.gmatch(call('HGET', meta, 'resumes') or '', '[^\n]+') do
  call('SADD', resumers, run)
end
call('SADD', active, run)
call('ZREM', expiry, run)
call('LPUSH', history, run)
call('LTRIM', history, 0, 2)
call('EXPIRE', history, lasts)
tell(inbox, '["submitted","' .. run .. '"]')
return {run, fingerprint}
