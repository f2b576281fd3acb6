-- Apply one step of the dispatcher, or nothing. A script cannot roll back, so every check comes
-- before the first write.
-- KEYS: meta
-- ARGV: epoch, sequence number, inbox cursor, fence, then
--   groups, each its length followed by its words. First the guards,
--     'states', key, the state that they must be in, tasks...
--     'locks', key, the token that must hold them or '' for free, mutexes...
--     'fields', key, '', fields that must exist...
--   then the Redis commands to run.
-- Returns 1, or 0 if this commit was applied before. Fails with STALE if a check does.
local meta = KEYS[1]
local current = call('HMGET', meta, 'epoch', 'sequence')
if current[1] ~= ARGV[1] then return stale('another dispatcher leads') end
if current[2] == ARGV[2] then return 0 end
if tonumber(current[2]) + 1 ~= tonumber(ARGV[2]) then return stale('a commit is missing') end

local at = 5
while ARGV[at + 1] == 'states' or ARGV[at + 1] == 'locks' or ARGV[at + 1] == 'fields' do
  local last, expected = at + ARGV[at], ARGV[at + 3]
  local of_states = ARGV[at + 1] == 'states'
  for i, value in ipairs(call('HMGET', ARGV[at + 2], unpack(ARGV, at + 4, last))) do
    local found = value or ''
    if of_states then found = value and string.match(value, '^%["(%l+)') or 'pending' end
    if ARGV[at + 1] == 'fields' then found = value and '' or 'gone' end
    if found ~= expected then
      return stale(ARGV[at + 3 + i] .. ' is [' .. found .. '], not [' .. expected .. ']')
    end
  end
  at = last + 1
end

even_if_full(meta)
call('HSET', meta, 'sequence', ARGV[2], 'cursor', ARGV[3], 'fence', ARGV[4])
call_each(at)
return 1
