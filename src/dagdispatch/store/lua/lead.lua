-- Take the lead if it is vacant, or still this dispatcher's. That ends every earlier epoch.
-- KEYS: meta, leader
-- ARGV: leader's name, a random suffix for the epoch, leader's lease in ms
-- Returns the new epoch, or nil.
local holder = call('GET', KEYS[2])
if holder and holder ~= ARGV[1] then return nil end
local epoch = call('HINCRBY', KEYS[1], 'epochs', 1) .. '-' .. ARGV[2]
call('HSET', KEYS[1], 'epoch', epoch, 'sequence', 0)
call('SET', KEYS[2], ARGV[1], 'PX', ARGV[3])
return epoch
