-- Acquires a key's lease, unless its record has changed since the caller read it.
-- KEYS: record, lease. ARGV: token, lease TTL in ms, prefix of the record as read, prefix length.
-- Returns 1 (granted), 0 (held by another) or the new record.
local prefix = redis.pcall('GETRANGE', KEYS[1], 0, ARGV[4] - 1)
if type(prefix) == 'string' and prefix ~= '' and prefix ~= ARGV[3] then
  return redis.call('GET', KEYS[1])
end

-- A value under the lease key that does not expire like a lease is corrupt, and is overwritten.
local ttl = redis.call('PTTL', KEYS[2])
local holder = redis.pcall('GET', KEYS[2])
if type(holder) ~= 'string' or ttl < 0 or ttl > tonumber(ARGV[2]) then
  redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[2])
  return 1
end

-- A "+" after the token asks the holder to publish the release.
if holder:sub(-1) ~= '+' then
  redis.call('APPEND', KEYS[2], '+')
end
return 0
