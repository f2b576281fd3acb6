-- End a worker's lease: at its own wish, or because the leader finds that it has run out.
-- The inbox then orders this against the worker's reports, so a report that came first counts.
-- KEYS: meta, inbox, held, leases, workers, nudge, its own wake, lost,
--   RQ's worker hash, RQ's set of workers, the RQ job that stands for its tasks, then
--   for each queue: RQ's set of its workers, RQ's set of what it executes
-- ARGV: worker, the leader's epoch or '' for the worker itself, the length of its lease or 0,
--   the id of that RQ job
-- Returns 1 if the lease was ended. Emits `returned` for each job that it held, and `fleet`.
local meta, inbox, held, leases, workers, nudge, wake, lost = unpack(KEYS, 1, 8)
local rq_worker, rq_workers, stand_in = unpack(KEYS, 9, 11)
local worker, epoch = ARGV[1], ARGV[2]
local MOST_LOST, LOST_SECONDS = 200, 3600

even_if_full(meta)
if epoch ~= '' then
  if call('HGET', meta, 'epoch') ~= epoch then return stale('another dispatcher leads') end
  local ends = call('ZSCORE', leases, worker)
  -- If the server's clock has stepped back, the lease still ends one length from now.
  if ends and ARGV[3] + 0 > 0 and ends - now() > ARGV[3] + 0 then
    call('ZADD', leases, string.format('%.3f', now() + ARGV[3]), worker)
  end
  if not ends or tonumber(ends) > now() then return 0 end
  local description = call('HGET', workers, worker)
  if description then
    call('ZADD', lost, ends, '[' .. cjson.encode(worker) .. ',' .. description .. ']')
    call('ZREMRANGEBYRANK', lost, 0, -MOST_LOST - 1)
    call('EXPIRE', lost, LOST_SECONDS)
  end
end
call('ZREM', leases, worker)
call('HDEL', workers, worker)
call('DEL', nudge, wake, rq_worker, stand_in)
call('SREM', rq_workers, rq_worker)
for at = 12, #KEYS, 2 do
  call('SREM', KEYS[at], rq_worker)
  for _, slot in ipairs(call('HKEYS', held)) do call('ZREM', KEYS[at + 1], ARGV[4] .. ':' .. slot) end
end
if epoch ~= '' then call('HINCRBY', meta, 'lost_workers', 1) end
give_back_all(inbox, held, epoch ~= '')
tell(inbox, '["fleet"]')
return 1
