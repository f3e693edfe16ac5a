-- The nodes whose requests wait for a key's slots: a hash from each node to "HELD LIMIT SINCE LAPSES".
-- A node leaves one slot free for each other that holds fewer, or as many and has waited longer.

-- A slot idles until the other node learns of it, so equals do not swap after each short request.
local SHORTEST_TURN = 100

-- Also gives since when this node has waited, if it does.
local function nodes_ahead(key, node, held, taken)
  local line, others, own_since = redis.call('HGETALL', key .. ':waiting'), {}
  for index = 1, #line, 2 do
    local its_held, limit, since, lapses = string.match(line[index + 1], '(%d+) (%d+) (%d+) (%d+)')
    if tonumber(lapses) <= now then
      redis.call('HDEL', key .. ':waiting', line[index])
    elseif tonumber(line[index]) == node then
      own_since = tonumber(since)
    elseif tonumber(limit) > taken then
      others[#others + 1] = { held = tonumber(its_held), since = tonumber(since) }
    end
  end
  local ahead = 0
  for _, other in ipairs(others) do
    if other.held < held or other.held == held and other.since + SHORTEST_TURN < (own_since or now) then
      ahead = ahead + 1
    end
  end
  return ahead, own_since
end

-- Gives how many slots are not this node's to take.
local function wait_in_line(key, node, held, limit, lifetime)
  local taken, line = in_flight(key), key .. ':waiting'
  local ahead, since = nodes_ahead(key, node, held, taken)
  redis.call('HSET', line, format('%d', node), format('%d %d %d %d', held, limit, since or now, now + lifetime))
  if redis.call('PTTL', line) < lifetime then
    redis.call('PEXPIRE', line, format('%d', lifetime))
  end
  return taken + ahead
end

local function leave_line(key, node)
  redis.call('HDEL', key .. ':waiting', format('%d', node))
end
