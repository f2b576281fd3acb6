-- Take a job off its queue, unless it has been claimed.
-- KEYS: meta, inbox, RQ's job hash, claimable, RQ queue, wake
-- ARGV: epoch, token, job id, and how: 'any'; 'stray', only if it was popped and not claimed; or
--   'quiet', without a word to the inbox
-- Returns 1 if it was taken back. Emits `returned`.
local meta, inbox, job, claimable, queue, wake = unpack(KEYS)
local epoch, token, id, how = unpack(ARGV)

if call('HGET', meta, 'epoch') ~= epoch then return stale('another dispatcher leads') end
if call('HEXISTS', job, 'assignment') == 0 then return 0 end
if how == 'stray' and call('LPOS', queue, id) then return 0 end
if call('LREM', claimable, 1, id) == 1 then call('LPOP', wake) end
if call('LREM', queue, 1, id) == 1 or call('HEXISTS', job, 'data') == 0 then
  call('DEL', job)
else
  -- A stock worker may be starting on it, and needs the hash to end cleanly.
  call('HDEL', job, 'assignment')
  call('EXPIRE', job, 600)
  call('LREM', queue .. ':intermediate', 1, id)
end
if how ~= 'quiet' then give_back(inbox, token, false) end
return 1
