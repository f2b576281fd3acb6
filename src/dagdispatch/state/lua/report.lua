-- Pass on a worker's report, store its tasks' output, and begin the slot's next turn.
-- KEYS: meta, inbox, held, workers, jobs, the run's meta, the run's logs
-- ARGV: worker, slot, next turn or '' if the job goes on, server id, token, report or '',
--   bytes of output that a run keeps in full, bytes that it keeps of each attempt after that,
--   then for each output: field, total size, size of the head, head and tail, and where the rest is
-- Returns the bytes of output that the run keeps, if this added to them.
-- Emits the report, and `returned` for a claim whose reply never reached the slot.
local meta, inbox, held, workers, jobs, run, logs = unpack(KEYS)
local worker, slot, turn, server, token, report = unpack(ARGV, 1, 6)

even_if_full(meta)
if report ~= '' then tell(inbox, report) end

-- A new server may have forgotten a job that is yet to be adopted.
local function is_wanted()
  if call('HEXISTS', jobs, token) == 1 then return true end
  return call('HGET', meta, 'server') ~= server and call('EXISTS', run) == 1
end

local stored
if ARGV[9] and is_wanted() then
  stored = tonumber(call('HGET', run, 'log_bytes') or 0)
  for at = 9, #ARGV, 5 do
    local head, bytes = ARGV[at + 2], ARGV[at + 3]
    if stored > tonumber(ARGV[7]) then
      local tail = string.sub(bytes, head + 1)
      if #bytes == tonumber(ARGV[at + 1]) then tail = bytes end
      head, bytes = 0, string.sub(tail, -ARGV[8])
    end
    local value = ARGV[at + 1] .. ':' .. head .. ':' .. bytes
    stored = stored + #value - call('HSTRLEN', logs, ARGV[at])
    call('HSET', logs, ARGV[at], value)
    if ARGV[at + 4] ~= '' then call('HSET', logs, '+' .. ARGV[at], ARGV[at + 4]) end
  end
  call('HSET', run, 'log_bytes', string.format('%d', stored))
end

if turn ~= '' and call('HEXISTS', workers, worker) == 1 then
  local last_turn, holds = held_by(call('HGET', held, slot))
  if last_turn < tonumber(turn) then
    call('HSET', held, slot, turn .. ':')
    -- A server that may have forgotten a report cannot tell what was never started.
    if holds ~= '' and holds ~= token and call('HGET', meta, 'server') == server then
      give_back(inbox, holds, false)
    end
  end
end
return stored
