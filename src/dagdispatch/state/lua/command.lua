-- Send the dispatcher a command, once. A pause or cancel also bars claims from this moment on.
-- KEYS: inbox, active, the run's meta, the mark that this command was sent
-- ARGV: run, command, the gate to set or ''
-- Emits the command.
local inbox, active, meta, sent = unpack(KEYS)
local run, command, gate = unpack(ARGV)

even_if_full(inbox)
-- The mark lasts for as long as the client keeps asking.
if call('SET', sent, '', 'EX', 600, 'GET') then return 0 end
if gate ~= '' and call('SISMEMBER', active, run) == 1 then
  call('HSET', meta, 'gate', gate)
end
tell(inbox, command)
return 1
