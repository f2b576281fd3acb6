-- Take away some of an owner's pins. A blob that loses its last becomes unused, or goes at once if
-- it is in Redis.
-- KEYS: storage, blobs, owners, unused, active, the owner's own key, its pins
-- ARGV: owner, the prefix of blobs' keys, and when: 'lapsed', if its key is gone and its time is
--   up; 'now'; or a run's id, unless that is unfinished
-- Returns how many pins are left, or -1 if it keeps them.
local storage, blobs, owners, unused, active, own, pins = unpack(KEYS)
local owner, blob_keys, when = unpack(ARGV)
local time = now()

even_if_full(storage)
if when == 'lapsed' then
  if call('EXISTS', own) == 1 or tonumber(call('ZSCORE', owners, owner) or 0) > time then return -1 end
elseif when ~= 'now' then
  if call('SISMEMBER', active, when) == 1 or call('EXISTS', own) == 0 then return -1 end
  call('HSET', own, 'evicted', 1)
end

for _, name in ipairs(call('HRANDFIELD', pins, 500)) do
  call('HDEL', pins, name)
  local count, bytes = string.match(call('HGET', blobs, name) or '1:0', '(%d+):(%d+)')
  if count == '1' then
    call('HDEL', blobs, name)
    if bytes ~= '0' then call('HINCRBY', storage, 'used', '-' .. bytes) end
    call('UNLINK', blob_keys .. name)
    call('ZADD', unused, time, name)
  else
    call('HSET', blobs, name, (count - 1) .. ':' .. bytes)
  end
end
local left = call('HLEN', pins)
if left == 0 then call('ZREM', owners, owner) end
return left
