-- Name blobs for an owner, so that collection leaves them. `blobs` maps each to "owners:bytes".
-- KEYS: storage, blobs, owners, unused, condemned, the owner's pins
-- ARGV: owner, seconds for which it counts as alive, the storage's id, its budget or 0, then for
--   each blob: name, bytes
-- Returns 0 if they are pinned. Otherwise nothing is, and it returns the bytes that the budget
-- lacks, or -1 to try again: the storage has moved, or one of them is being deleted.
local storage, blobs, owners, unused, condemned, pins = unpack(KEYS)
local time, budget, added = now(), tonumber(ARGV[4]), 0

if (call('HGET', storage, 'id') or '') ~= ARGV[3] then return -1 end
for at = 5, #ARGV, 2 do
  if call('HEXISTS', blobs, ARGV[at]) == 0 then
    if tonumber(call('ZSCORE', condemned, ARGV[at]) or 0) > time then return -1 end
    added = added + ARGV[at + 1]
  end
end
local lack = tonumber(call('HGET', storage, 'used') or 0) + added - budget
if budget > 0 and added > 0 and lack > 0 then return lack end

call('ZADD', owners, 'GT', time + ARGV[2], ARGV[1])
for at = 5, #ARGV, 2 do
  local name = ARGV[at]
  if call('HSETNX', pins, name, ARGV[at + 1]) == 1 then
    local count, bytes = string.match(call('HGET', blobs, name) or '0:' .. ARGV[at + 1], '(%d+):(%d+)')
    call('HSET', blobs, name, (count + 1) .. ':' .. bytes)
    if count == '0' then
      call('HINCRBY', storage, 'used', bytes)
      call('ZREM', unused, name)
      call('ZREM', condemned, name)
    end
  end
end
return 0
