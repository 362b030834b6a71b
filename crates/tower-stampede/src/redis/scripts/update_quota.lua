-- Records a node's use of the shared origin limit, and returns its share. A demand of 0 removes the node.
-- KEYS: quota, a string of "node:held:demand:expiry;" entries.
-- ARGV: node, total, demand, held, time in ms, share TTL in ms.
local node, total, demand = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local held, now, ttl = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])

local entries, others_held, total_demand, preceding_demand, has_silent_node = {}, 0, demand, 0, false
local stored = redis.pcall('GET', KEYS[1])
for entry, id, its_held, its_demand, expiry in (type(stored) == 'string' and stored or ''):gmatch('((%x+):(%d+):(%d+):(%d+);)') do
  if id ~= node and tonumber(expiry) > now then
    entries[#entries + 1] = entry
    others_held, total_demand = others_held + its_held, total_demand + its_demand
    preceding_demand = preceding_demand + (id < node and its_demand or 0)
    has_silent_node = has_silent_node or expiry - now < ttl * 0.8
  end
end

local share = 0
if demand > 0 then
  -- Each node gets 1, and the rest is divided by demand. Rounding the running sum leaves no remainder.
  local spare = math.max(0, total - #entries - 1)
  local function round_share(sum) return math.floor(spare * sum / total_demand + 0.5) end
  local fair_share = 1 + round_share(preceding_demand + demand) - round_share(preceding_demand)
  -- A node gets only what the others have released, so the shares add up to at most the total. The
  -- exceptions prevent starvation: more nodes than the total, or one that has stopped and releases nothing.
  local min_share = (#entries >= total or has_silent_node) and 1 or 0
  share = math.max(min_share, math.min(fair_share, total - others_held))
  entries[#entries + 1] = string.format('%s:%d:%d:%d;', node, math.max(share, held), demand, now + ttl)
end
redis.call('SET', KEYS[1], table.concat(entries), 'PX', ttl)
return share
