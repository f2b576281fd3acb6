-- Shared by every script. Arguments and results of tasks pass through as opaque strings.
local call = redis.call

local function now()
  local time = call('TIME')
  return time[1] + time[2] / 1000000
end

-- A full server allows a script any write after a first one that could free memory.
local function even_if_full(key)
  call('PERSIST', key)
end

local function tell(inbox, message)
  call('XADD', inbox, '*', 'm', message)
end

local function give_back(inbox, token, lost)
  tell(inbox, '["returned","' .. token .. '",' .. tostring(lost) .. ']')
end

-- A worker's `held` hash maps each slot to "turn:token". The token is empty while it is idle.
local function held_by(value)
  local turn, token = string.match(value or '-1:', '^(.-):(.*)$')
  return tonumber(turn), token
end

local function give_back_all(inbox, held, lost)
  for _, value in ipairs(call('HVALS', held)) do
    local _, token = held_by(value)
    if token ~= '' then give_back(inbox, token, lost) end
  end
  call('DEL', held)
end

local function stale(why)
  return redis.error_reply('STALE ' .. why)
end


-- Run the commands in ARGV from `at` on. Each is its length followed by its words.
local function call_each(at)
  while ARGV[at] do
    local last = at + ARGV[at]
    call(unpack(ARGV, at + 1, last))
    at = last + 1
  end
end
