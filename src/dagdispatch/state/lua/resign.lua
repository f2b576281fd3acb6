-- Give up the lead, and wake one dispatcher that stands by.
-- KEYS: meta, leader, vacancy
-- ARGV: epoch
if call('HGET', KEYS[1], 'epoch') ~= ARGV[1] then return 0 end
call('DEL', KEYS[2], KEYS[3])
call('HDEL', KEYS[1], 'epoch')
call('RPUSH', KEYS[3], '')
call('EXPIRE', KEYS[3], 5)
return 1
