-- Extends a lease that the caller holds.
-- KEYS: lease. ARGV: token, lease TTL in ms. Returns whether the caller held it.
local holder = redis.pcall('GET', KEYS[1])
if holder ~= ARGV[1] and holder ~= ARGV[1] .. '+' then
  return 0
end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
