-- End a worker's lease: at its own wish, or because the leader finds that it has run out.
-- The inbox then orders this against the worker's reports, so a report that came first counts.
-- KEYS: meta, inbox, held, leases, workers, nudge, RQ's worker hash, then RQ's sets of workers
-- ARGV: worker, the leader's epoch or '' for the worker itself
-- Returns 1 if the lease was ended. Emits `returned` for each job that it held, and `fleet`.
local meta, inbox, held, leases, workers, nudge, rq_worker = unpack(KEYS, 1, 7)
local worker, epoch = ARGV[1], ARGV[2]

if epoch ~= '' then
  if call('HGET', meta, 'epoch') ~= epoch then return stale('another dispatcher leads') end
  local ends = call('ZSCORE', leases, worker)
  if not ends or tonumber(ends) > now() then return 0 end
end
call('ZREM', leases, worker)
call('HDEL', workers, worker)
call('DEL', nudge, rq_worker)
for at = 8, #KEYS do call('SREM', KEYS[at], rq_worker) end
if epoch ~= '' then call('HINCRBY', meta, 'lost_workers', 1) end
give_back_all(inbox, held, epoch ~= '')
tell(inbox, '["fleet"]')
return 1
