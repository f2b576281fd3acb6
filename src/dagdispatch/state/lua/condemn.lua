-- Choose unused blobs to delete. Until that is done, or its time is up, nobody can pin them.
-- KEYS: blobs, unused, condemned
-- ARGV: seconds for which a blob must have been unused, seconds that deleting may take, the prefix
--   of blobs' keys
-- Returns their names.
local blobs, unused, condemned = unpack(KEYS)
local time, names = now(), {}

even_if_full(blobs)
for _, name in ipairs(call('ZRANGEBYSCORE', unused, '-inf', time - ARGV[1], 'LIMIT', 0, 100)) do
  if call('HEXISTS', blobs, name) == 1 then
    call('ZREM', unused, name)
  else
    -- It comes up again if whoever deletes it dies.
    call('ZADD', unused, time + ARGV[2], name)
    call('ZADD', condemned, time + ARGV[2], name)
    call('UNLINK', ARGV[3] .. name)
    names[#names + 1] = name
  end
end
return names
