-- Give a slot the next job of its queues, or the one job that a stock worker has popped.
-- Jobs of other RQ applications are not in `claimable`, so they stay where they are.
-- KEYS: meta, inbox, held, RQ's suspension flag, jobs, the claimable jobs placed on this worker,
--   then for each queue: claimable, RQ queue, wake
-- ARGV: worker, slot, turn, server id, prefix of RQ's job keys, prefix of job ids, token or '',
--   and 1 if the worker cannot reach storage, so that it leaves the jobs of shipped runs
-- Returns the payload, from the field `assignment`; nil if there is none; 0 if it may not claim now.
-- Emits `claimed` unless the job is quick, and `returned` for a job of a paused or stopping run.
local meta, inbox, held, suspended, jobs, placed = unpack(KEYS, 1, 6)
local worker, slot, turn, server, job_keys, id_prefix, wanted, no_storage = unpack(ARGV)

local function take(id, popped)
  local key, token = job_keys .. id, string.sub(id, #id_prefix + 1)
  local payload, run, kind = unpack(call('HMGET', key, 'assignment', 'run', 'kind'))
  if not payload then return nil end
  local gate = call('HGET', run, 'gate')
  local open = not gate or gate == '' or (gate == 'stopping' and kind == 'cleanup')
  if call('HEXISTS', jobs, token) == 0 then
    -- It has been reported on, and is queued only because the server forgot its claim.
    open = false
  elseif open then
    call('HSET', held, slot, turn .. ':' .. token)
    if kind ~= 'quick' then
      tell(inbox, '["claimed","' .. token .. '",' .. cjson.encode(worker) .. ']')
    end
  else
    give_back(inbox, token, false)
  end
  -- A stock worker deletes the job itself, and fails if it is gone before.
  if popped then
    call('HDEL', key, 'assignment')
    if wanted == '' then call('EXPIRE', key, 60) end
  else
    call('DEL', key)
  end
  return open and payload or nil
end

local left_some = false
local function next_claimable(claimable)
  if no_storage ~= '1' then return call('LPOP', claimable) or nil end
  for _, id in ipairs(call('LRANGE', claimable, 0, 199)) do
    if call('HEXISTS', job_keys .. id, 'shipped') == 0 then
      call('LREM', claimable, 1, id)
      return id
    end
    left_some = true
  end
end

-- The wake-up that this call used was for a job that it leaves to others.
local function pass_on_wake_up()
  for at = 7, #KEYS, 3 do
    if call('LLEN', KEYS[at + 2]) < call('LLEN', KEYS[at]) then call('RPUSH', KEYS[at + 2], '') end
  end
end

if call('HGET', meta, 'server') ~= server then return 0 end
if call('HGET', held, slot) ~= turn .. ':' then
  -- The call came over a connection that the slot has given up.
  pass_on_wake_up()
  return 0
end

if wanted ~= '' then
  if call('LREM', KEYS[7], 1, id_prefix .. wanted) == 1 then call('LPOP', KEYS[9]) end
  return take(id_prefix .. wanted, true)
end

if call('EXISTS', suspended) == 1 then return 0 end
for id in function() return next_claimable(placed) end do
  local payload = take(id, false)
  if payload then
    pass_on_wake_up()
    return payload
  end
end
for at = 7, #KEYS, 3 do
  for _ = 1, 100 do
    local id = next_claimable(KEYS[at])
    if not id then break end
    -- From the tail, since another application may have any number of older jobs waiting.
    -- One that a stock worker has popped and not claimed is taken too: that may be unable to run it.
    local gone = call('LREM', KEYS[at + 1], -1, id) == 0
    local payload = take(id, gone and call('HEXISTS', job_keys .. id, 'data') == 1)
    if payload then
      if #KEYS > 9 then pass_on_wake_up() end
      return payload
    end
  end
end
if left_some then
  pass_on_wake_up()
  return 0
end
return nil
