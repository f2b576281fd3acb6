-- Renew a worker's lease, and say which of its jobs it must stop.
-- KEYS: meta, inbox, held, leases, workers, jobs, stops, then for each queue: claimable, wake
-- ARGV: worker, its description, lease in seconds, server id, then for each job: slot, turn, token
-- Returns the time, 1 if the dispatcher has accepted this server, and the tokens to stop.
-- Emits `fleet` if the description is new.
local meta, inbox, held, leases, workers, jobs, stops = unpack(KEYS, 1, 7)
local worker, description = ARGV[1], ARGV[2]

even_if_full(meta)
local time = now()
call('ZADD', leases, string.format('%.3f', time + ARGV[3]), worker)
if call('HGET', workers, worker) ~= description then
  call('HSET', workers, worker, description)
  tell(inbox, '["fleet"]')
end

local accepted = call('HGET', meta, 'server') == ARGV[4]
local reply = {string.format('%.6f', time), accepted and 1 or 0}
for at = 5, #ARGV, 3 do
  local slot, turn, token = unpack(ARGV, at, at + 2)
  local last_turn, holds = held_by(call('HGET', held, slot))
  if holds ~= token and last_turn <= tonumber(turn) then
    call('HSET', held, slot, turn .. ':' .. token)
  end
  if call('SISMEMBER', stops, token) == 1 or (accepted and call('HEXISTS', jobs, token) == 0) then
    reply[#reply + 1] = token
  end
end

-- A wake-up goes astray when a slot dies, or is refused, just after taking it.
for at = 8, #KEYS, 2 do
  for _ = call('LLEN', KEYS[at + 1]) + 1, call('LLEN', KEYS[at]) do
    call('RPUSH', KEYS[at + 1], '')
  end
end
return reply
