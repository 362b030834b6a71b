-- Reads the purge log and appends to it. The log is one sorted set, so that it is evicted whole:
--   "v1:<epoch>:<server run id>" at -1, "floor" at the last trimmed index, each purge at its index.
-- KEYS: log. ARGV: known epoch, known index, spare epoch, channel, purges (16 hex digits each),
--   page size, cap, log life in ms.
-- Returns: epoch, floor, index reached, 1 if that is the end, seconds, microseconds, purges read.
local log, channel, purges = KEYS[1], ARGV[4], ARGV[5]
local page, cap = tonumber(ARGV[6]), tonumber(ARGV[7])

-- This first write fails on a read-only server. It also lifts the memory limit for the rest of
-- the script, so a full Redis still takes purges.
redis.call('PEXPIRE', log, ARGV[8])

-- Another process may have been restored or promoted from a copy that lacks some purges.
local info = redis.pcall('INFO', 'server')
local run = type(info) == 'string' and info:match('run_id:(%x+)') or ''

local head = redis.pcall('ZRANGE', log, 0, 1, 'WITHSCORES')
local epoch, wrote = (head[1] or ''):match('^v1:(' .. ('%x'):rep(16) .. '):(%x*)$')
local floor, last = 0, 0
if epoch and head[3] == 'floor' then
  floor = tonumber(head[4])
  last = tonumber(redis.call('ZRANGE', log, -1, -1, 'WITHSCORES')[2])
else
  epoch = nil
end

local known = epoch == ARGV[1] and tonumber(ARGV[2]) or 0
local is_sound = epoch and floor >= 0 and floor % 1 == 0 and last % 1 == 0 and last < 2 ^ 53
local is_other_server = run ~= '' and wrote ~= '' and run ~= wrote
if not is_sound or is_other_server or known > last then
  epoch, floor, last, known = ARGV[3], 0, 0, 0
  redis.call('DEL', log)
  redis.call('ZADD', log, -1, 'v1:' .. epoch .. ':' .. run, 0, 'floor')
  redis.call('PEXPIRE', log, ARGV[8])
  redis.call('PUBLISH', channel, 'S')
end

local read = {}
if known < last then
  local from = string.format('(%d', math.max(known, floor))
  read = redis.call('ZRANGEBYSCORE', log, from, '+inf', 'WITHSCORES', 'LIMIT', 0, page)
end
local reached = #read == 2 * page and tonumber(read[#read]) or last

if reached == last and purges ~= '' then
  for n = 1, #purges / 16 do
    redis.call('ZADD', log, last + n, purges:sub(n * 16 - 15, n * 16))
  end
  local excess = redis.call('ZCARD', log) - 2 - cap
  if excess > 0 then
    local trimmed = redis.call('ZRANGE', log, excess + 1, excess + 1, 'WITHSCORES')[2]
    redis.call('ZREMRANGEBYRANK', log, 1, excess + 1)
    redis.call('ZADD', log, trimmed, 'floor')
  end
  redis.call('PUBLISH', channel, string.format('P%s%016x%s', epoch, last, purges))
end

local time = redis.call('TIME')
return { epoch, floor, reached, reached == last and 1 or 0, time[1], time[2], read }
