-- Record where a namespace's storage is, unless blobs that are named would be left behind.
-- KEYS: storage, blobs
-- ARGV: the address as it was read or '', the new one or '' for Redis, the new one's id
-- Returns 1 if it was recorded.
if (call('HGET', KEYS[1], 'url') or '') ~= ARGV[1] then return 0 end
if ARGV[1] ~= '' and call('HLEN', KEYS[2]) > 0 then return 0 end
even_if_full(KEYS[1])
call('HSET', KEYS[1], 'url', ARGV[2], 'id', ARGV[3])
return 1
