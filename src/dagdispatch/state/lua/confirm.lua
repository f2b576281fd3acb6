-- Check that a worker holds the jobs that the leader takes it to hold. One adopted on the
-- worker's word after a restart may have been given up since, and no report would ever come.
-- A job that was reported is told of too, but the report is ahead in the inbox.
-- KEYS: meta, inbox, held
-- ARGV: epoch, tokens
-- Emits `returned`, as lost, for each job that it does not hold.
local meta, inbox, held = unpack(KEYS)

if call('HGET', meta, 'epoch') ~= ARGV[1] then return stale('another dispatcher leads') end
even_if_full(meta)
local holds = {}
for _, value in ipairs(call('HVALS', held)) do
  local _, token = held_by(value)
  holds[token] = true
end
for at = 2, #ARGV do
  if not holds[ARGV[at]] then give_back(inbox, ARGV[at], true) end
end
