-- Take the lead if it is vacant, or still this dispatcher's. That ends every earlier epoch.
-- KEYS: meta, leader
-- ARGV: leader's name, a random suffix for the epoch, leader's lease in ms, the latest fence that
--   the caller has seen stored, server id
-- Returns the new epoch, or nil.
even_if_full(KEYS[1])
if tonumber(call('HGET', KEYS[1], 'fence') or 0) < tonumber(ARGV[4]) then
  call('HSET', KEYS[1], 'forgetful', ARGV[5])
end
local holder = call('GET', KEYS[2])
if holder and holder ~= ARGV[1] then
  -- A lease that is longer than it ever was shows that the server's clock has stepped back.
  local lease = call('HGET', KEYS[1], 'lease')
  if lease and call('PTTL', KEYS[2]) > tonumber(lease) then call('PEXPIRE', KEYS[2], lease) end
  return nil
end
local epoch = call('HINCRBY', KEYS[1], 'epochs', 1) .. '-' .. ARGV[2]
call('HSET', KEYS[1], 'epoch', epoch, 'sequence', 0, 'lease', ARGV[3])
call('SET', KEYS[2], ARGV[1], 'PX', ARGV[3])
return epoch
