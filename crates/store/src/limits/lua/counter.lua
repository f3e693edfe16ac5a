-- Rates and quotas, as in the engine's table/counter.rs. Times are milliseconds on this server's clock.
--
-- A value is "SPENT TIME DRAIN UNIT", then " HOLDER:COUNT:EXPIRY" for each lease. A request is UNIT
-- ticks. A rate loses DRAIN ticks a millisecond from TIME on; a quota has DRAIN 0 and ends at TIME.
--
-- A lease takes up room without draining, and becomes SPENT once it is reported as used. So its
-- requests are never counted earlier than they were made, and cannot add to a burst.

local floor, ceil, min, max, format = math.floor, math.ceil, math.min, math.max, string.format
local MAX_SPENT = 2 ^ 53
local MAX_CAPACITY = 2 ^ 52
local LEASE_TTL = 3000

local time = redis.call('TIME')
local now = time[1] * 1000 + floor(time[2] / 1000)

local function load(key)
  local counter = { key = key, spent = 0, ends = 0, drain = 0, unit = 1, leased = 0, leases = false, changed = false }
  local value = redis.call('GET', key)
  local spent, at, drain, unit, leases = string.match(value or '', '^(%d+) (%d+) (%d+) (%d+)(.*)')
  if not spent then
    return counter
  elseif drain ~= '0' then
    counter.drain, counter.unit = tonumber(drain), tonumber(unit)
    counter.spent = max(0, spent - max(0, now - at) * counter.drain)
  elseif tonumber(at) > now then
    counter.spent, counter.ends = tonumber(spent), tonumber(at)
  else
    return counter
  end
  if leases ~= '' then
    counter.leases = {}
    for holder, count, expiry in string.gmatch(leases, ' (%x+):(%d+):(%d+)') do
      if tonumber(expiry) > now then
        counter.leases[holder] = { count = tonumber(count), expiry = tonumber(expiry) }
        counter.leased = counter.leased + count
      else
        -- Its holder is gone, and may have used it all.
        counter.spent, counter.changed = counter.spent + count * counter.unit, true
      end
    end
  end
  return counter
end

local function taken(counter)
  return min(counter.spent + counter.leased * counter.unit, MAX_SPENT)
end

local function save(counter)
  if taken(counter) == 0 then
    return redis.call('DEL', counter.key)
  end
  local at, lifetime = counter.ends, counter.ends - now
  if counter.drain > 0 then
    at, lifetime = now, ceil(taken(counter) / counter.drain) + (counter.leased > 0 and LEASE_TTL or 0)
  end
  local value = format('%d %d %d %d', min(counter.spent, MAX_SPENT), at, counter.drain, counter.unit)
  if counter.leases then
    for holder, lease in pairs(counter.leases) do
      value = value .. format(' %s:%d:%d', holder, lease.count, lease.expiry)
    end
  end
  redis.call('SET', counter.key, value, 'PX', format('%d', lifetime + 1))
end

-- The engine's Pace::convert.
local function change_pace(counter, drain, unit)
  local requests = ceil(counter.spent / counter.unit)
  local owed = min(requests * unit, MAX_CAPACITY)
  if counter.spent > 0 and drain * counter.unit > counter.drain * unit then
    local waited = floor((requests * counter.unit - counter.spent) / counter.drain)
    owed = max(0, owed - min(waited * drain, unit))
  end
  counter.spent, counter.drain, counter.unit = owed, drain, unit
end

-- The node names two windows by its own clock. This server's clock picks one, or one beside them.
local function calendar_end(start, middle, last)
  if now >= middle then
    return middle + (floor((now - middle) / (last - middle)) + 1) * (last - middle)
  end
  return middle - floor((middle - 1 - now) / (middle - start)) * (middle - start)
end

-- Loads a counter under a limit. What was counted under another limit is rewritten for this one.
local function load_under(key, kind, a, b, c)
  local counter = load(key)
  local is_live, differs = taken(counter) > 0, false
  if kind == 'rate' then
    differs = counter.drain ~= a or counter.unit ~= b
    if differs then
      change_pace(counter, a, b)
    end
  else
    local ends
    if kind == 'calendar' then
      ends = calendar_end(a, b, c)
    else
      ends = counter.ends > now and min(counter.ends, now + a) or now + a
    end
    differs, counter.ends = ends ~= counter.ends, ends
  end
  counter.changed = counter.changed or differs and is_live
  return counter
end
