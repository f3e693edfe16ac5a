-- Rates and quotas, as in the limiter's table/counter.rs. Times are milliseconds on this server's clock.
--
-- A value is "SPENT TIME DRAIN UNIT", then " HOLDER:COUNT:EXPIRY" for each lease. A request is UNIT
-- ticks. A rate loses DRAIN ticks a millisecond from TIME on; a quota has DRAIN 0 and ends at TIME.
--
-- In a zone with plans, a key has one such counter for each rate or period, joined by "|" with the
-- latest first, and a quota's ends in " @PERIOD". A node that knows only one counter reads the first.
--
-- A sliding window has one for each part, in the same way.
--
-- A lease takes up room without draining, and becomes SPENT once it is reported as used. So its
-- requests are never counted earlier than they were made, and cannot add to a burst.

local floor, ceil, min, max, format = math.floor, math.ceil, math.min, math.max, string.format
local MAX_SPENT = 2 ^ 53
local MAX_CAPACITY = 2 ^ 52
local LEASE_TTL = 3000
local MAX_DRAINED = 8
local SHORTEST_MONTH, LONGEST_MONTH = (28 * 24 - 2) * 3600000, 59 * 24 * 3600000

local time = redis.call('TIME')
local now = time[1] * 1000 + floor(time[2] / 1000)

local function parse(key, value)
  local counter = { key = key, spent = 0, ends = 0, drain = 0, unit = 1, leased = 0, leases = false, changed = false }
  local spent, at, drain, unit, leases = string.match(value or '', '^(%d+) (%d+) (%d+) (%d+)([^|]*)')
  if not spent then
    return counter
  elseif drain ~= '0' then
    counter.drain, counter.unit = tonumber(drain), tonumber(unit)
    counter.spent = max(0, spent - max(0, now - at) * counter.drain)
  elseif tonumber(at) > now then
    counter.spent, counter.ends = tonumber(spent), tonumber(at)
    counter.stored_end = counter.ends
  else
    return counter
  end
  if leases ~= '' then
    counter.leases, counter.period = {}, tonumber(string.match(leases, ' @(%d+)'))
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

-- Its text, and the milliseconds for which it matters.
local function written(counter)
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
  return counter.period and value .. format(' @%d', counter.period) or value, lifetime
end

local function save(counter)
  if counter.last_end and counter.ends > now and counter.ends ~= counter.last_end then
    local lifetime = counter.ends + SHORTEST_MONTH - now
    redis.call('SET', counter.key .. ':anchored', format('%d', counter.ends), 'PX', format('%d', lifetime))
  end
  -- A window that was open already has its key's expiry, which is dear to set again. Redis 5 lacks KEEPTTL.
  if counter.ends == counter.stored_end and counter.spent > 0 and not (counter.leases or counter.others) then
    local value = format('%d %d 0 1', min(counter.spent, MAX_SPENT), counter.ends)
    if redis.pcall('SET', counter.key, value, 'KEEPTTL').ok then
      return
    end
  end
  local value, lifetime = nil, 0
  if taken(counter) > 0 or counter.drain > 0 and counter.others and counter.others[1] then
    value, lifetime = written(counter)
  end
  if counter.others then
    for _, other in ipairs(counter.others) do
      local text, its_lifetime = written(other)
      value, lifetime = value and value .. '|' .. text or text, max(lifetime, its_lifetime)
    end
  end
  if not value then
    return redis.call('DEL', counter.key)
  end
  redis.call('SET', counter.key, value, 'PX', format('%d', lifetime + 1))
end

-- The counter that `rank` puts highest above 0, or a new one. The key's other counters come with it.
local function load_best(key, rank)
  local others, best, best_rank, is_live = {}, nil, 0, false
  for value in string.gmatch(redis.call('GET', key) or '', '[^|]+') do
    local counter = parse(key, value)
    -- A drained rate shows that its plan has taken over what the others had spent.
    if taken(counter) > 0 or counter.drain > 0 and #others < MAX_DRAINED then
      others[#others + 1], is_live = counter, is_live or taken(counter) > 0
      if rank(counter) > best_rank then
        best, best_rank = #others, rank(counter)
      end
    end
  end
  local own = best and table.remove(others, best) or parse(key)
  own.others = is_live and others or {}
  return own
end

local function at_pace(drain, unit)
  return function(counter)
    return counter.drain == drain and counter.unit == unit and 1 or 0
  end
end

-- The limiter's Pace::convert.
local function convert(counter, spent, drain, unit, most_credit)
  local requests, is_faster = ceil(spent / counter.unit), spent > 0 and drain * counter.unit > counter.drain * unit
  local waited = is_faster and floor((requests * counter.unit - spent) / counter.drain) or 0
  return max(0, min(requests * unit, MAX_CAPACITY) - min(waited * drain, most_credit)), is_faster
end

-- The node names two windows by its own clock. This server's clock picks one, or one beside them.
local function calendar_end(start, middle, last, moment)
  if moment >= middle then
    return middle + (floor((moment - middle) / (last - middle)) + 1) * (last - middle)
  end
  return middle - floor((middle - 1 - moment) / (middle - start)) * (middle - start)
end

-- The limiter's rule/anchor.rs. The node names the ends of two windows. KEY:anchored has that of the key's latest.
local function anchored_end(last_end, first, second)
  if last_end > now then
    return last_end
  end
  return first > now and first >= last_end + SHORTEST_MONTH and first or second
end

local function window_end(kind, a, b, c, opened)
  return kind == 'calendar' and calendar_end(a, b, c, opened) or opened + a
end

-- The limiter's table/parts.rs: the part that ends at `ends` or later, and what the others hold.
local function load_part(key, ends, period)
  local counter = load_best(key, function()
    return 0
  end)
  local others = counter.others
  counter.others, counter.counted, counter.besides, counter.ends = {}, {}, 0, ends
  counter.period = period > 0 and period or nil
  for _, part in ipairs(others) do
    local counts = period == 0 or (part.period or 0) <= period and part.ends <= ends
    if counts and part.ends >= ends and (period == 0 or (part.period or period) == period) then
      counter.spent, counter.changed = counter.spent + taken(part), counter.changed or part.ends > ends
    else
      counter.others[#counter.others + 1] = part
      if counts then
        counter.counted[#counter.counted + 1], counter.besides = part, counter.besides + taken(part)
      end
    end
  end
  return counter
end

-- When so much of a sliding window will have been freed.
local function freed_at(counter, excess)
  table.sort(counter.counted, function(a, b)
    return a.ends < b.ends
  end)
  for _, part in ipairs(counter.counted) do
    excess = excess - taken(part)
    if excess <= 0 then
      return part.ends
    end
  end
  return counter.ends
end

local function ending_at(ends)
  return function(part)
    return part.ends == ends and 1 or 0
  end
end

-- The limiter's table/plans.rs. `period` is 0 in a zone without plans.
local function load(key, kind, capacity, a, b, c, period)
  if kind == 'anchored' then
    local last_end = tonumber(redis.call('GET', key .. ':anchored') or 0)
    local ends = anchored_end(last_end, b, c)
    local counter = load(key, 'calendar', capacity, min(a, now), ends, max(c, ends + SHORTEST_MONTH), period)
    local is_open = last_end <= now and counter.ends > now and counter.ends <= now + LONGEST_MONTH
    counter.last_end, counter.anchored_end = last_end, is_open and counter.ends or ends
    return counter
  elseif period == 0 then
    return parse(key, redis.call('GET', key))
  elseif kind == 'rate' then
    return load_best(key, at_pace(a, b))
  end
  local ends = window_end(kind, a, b, c, now)
  local counter = load_best(key, function(it)
    local may_be_own = not it.period and (it.ends == ends or kind == 'window' and it.ends < ends)
    return it.period == period and math.huge or may_be_own and it.ends or 0
  end)
  counter.period = period
  -- Of the windows that carry at least so much into one that opens at `moment`: the most, and until when.
  local function carried(moment, least)
    local most, latest = 0, nil
    for _, other in ipairs(counter.others) do
      local its_period, its_end = other.period or 0, 0
      if its_period < period then
        its_end = other.ends <= window_end(kind, a, b, c, moment) and other.ends or 0
      elseif its_period % 2 == 0 then
        its_end = min(other.ends, window_end(kind, a, b, c, other.ends - its_period / 2))
      end
      if its_end > moment and taken(other) >= least then
        most, latest = max(most, taken(other)), max(latest or 0, its_end)
      end
    end
    return most, latest
  end
  if counter.ends == 0 then
    counter.spent, counter.carried_until = carried(now, 0)
  end
  if counter.spent > 0 then
    counter.refused_until = select(2, carried(counter.carried_until or counter.ends, capacity))
  end
  return counter
end

-- Loads a counter under a limit. What was counted before a reload changed that limit is rewritten for it.
local function load_under(key, kind, capacity, a, b, c, period)
  if kind == 'sliding' then
    return load_part(key, now - now % b + b + a, period)
  end
  local counter = load(key, kind, capacity, a, b, c, period)
  local is_live, differs = taken(counter) > 0 and not counter.carried_until, false
  if kind == 'rate' then
    differs = counter.drain ~= a or counter.unit ~= b
    if differs then
      counter.spent, counter.drain, counter.unit = convert(counter, counter.spent, a, b, b), a, b
      for _, other in ipairs(counter.others or {}) do
        local carried, is_faster = convert(other, taken(other), a, b, math.huge)
        counter.spent, counter.is_upgrade = max(counter.spent, carried), counter.is_upgrade or is_faster
      end
      counter.is_upgrade = counter.is_upgrade and counter.spent > 0
      counter.carried_until = counter.others and not counter.is_upgrade and 0
    end
  else
    local ends
    if kind == 'calendar' then
      ends = calendar_end(a, b, c, now)
    elseif kind == 'anchored' then
      ends = counter.anchored_end
    else
      ends = counter.ends > now and min(counter.ends, now + a) or now + a
    end
    differs, counter.ends = ends ~= counter.ends, ends
  end
  counter.changed = counter.changed or differs and is_live
  return counter
end
