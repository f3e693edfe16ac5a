-- Requests in flight, or holds: a sorted set of "TOKEN:COST", scored by the time at which the slot lapses unless
-- its worker holds it again. The member "total" has the sum of the costs as a negative score.

local SLOT_TTL = 12000
-- Keeps one call short after a busy node has died.
local MAX_LAPSED = 1000

local function cost_of(slot)
  return string.match(slot, ':(%d+)$')
end

local function hold_slot(key, slot)
  if redis.call('ZADD', key, format('%d', now + SLOT_TTL), slot) == 1 then
    redis.call('ZINCRBY', key, '-' .. cost_of(slot), 'total')
  end
  redis.call('PEXPIRE', key, SLOT_TTL)
end

local function release_slot(key, slot)
  if redis.call('ZREM', key, slot) == 1 and tonumber(redis.call('ZINCRBY', key, cost_of(slot), 'total')) >= 0 then
    redis.call('DEL', key)
  end
end

local function in_flight(key)
  for _, slot in ipairs(redis.call('ZRANGEBYSCORE', key, '(0', format('%d', now), 'LIMIT', 0, MAX_LAPSED)) do
    release_slot(key, slot)
  end
  return 0 - (redis.call('ZSCORE', key, 'total') or 0)
end
