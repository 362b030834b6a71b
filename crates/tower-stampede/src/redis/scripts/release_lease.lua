-- Releases a lease that the caller holds, and writes its result. A caller that lost it does nothing,
-- unless its action is "overwrite".
-- KEYS: record, lease. ARGV: token, channel, notification, action, record, record TTL in ms.
local holder = redis.pcall('GET', KEYS[2])
local is_awaited = type(holder) == 'string' and holder:sub(-1) == '+'
if ARGV[4] ~= 'overwrite' and holder ~= ARGV[1] and holder ~= ARGV[1] .. '+' then
  return 0
end

-- The record goes first: Redis checks its memory limit only at a script's first write. If it is
-- refused, the lease must still be released.
local action, result = ARGV[4], 1
if action == 'set' or action == 'overwrite' or (action == 'set-if-awaited' and is_awaited) then
  result = redis.pcall('SET', KEYS[1], ARGV[5], 'PX', ARGV[6])
elseif action ~= 'keep' then
  redis.call('DEL', KEYS[1])
end
redis.call('DEL', KEYS[2])
if is_awaited then
  redis.call('PUBLISH', ARGV[2], ARGV[3])
end
return result
