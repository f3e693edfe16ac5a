-- The limiter's abuse.rs. KEY:ban is "UNTIL STRIKES". KEY:values is a sorted set of the values that the key has used, scored by
-- the end of their windows, and by a half more once a second request has used the value.

local function end_of_value(key, value)
  return tonumber(redis.call('ZSCORE', key .. ':values', value) or 0)
end

-- Gives the new values of those in a text, and the others that only one request has used, with their ends.
local function sort_values(key, values, window_end, flags)
  local new, used_once = {}, {}
  for value in string.gmatch(values, '%x+') do
    local ends = end_of_value(key, value)
    local is_new = floor(ends) <= now or floor(ends) > window_end
    flags[#flags + 1], new[#new + 1] = is_new and 1 or 0, is_new and value or nil
    used_once[value] = not is_new and ends % 1 == 0 and ends or nil
  end
  return new, used_once
end

local function mark_values(key, values, window_end)
  key = key .. ':values'
  redis.call('ZREMRANGEBYSCORE', key, '-inf', format('%d', now))
  for _, value in ipairs(values) do
    redis.call('ZADD', key, format('%d', window_end), value)
  end
  if redis.call('PTTL', key) < window_end - now then
    redis.call('PEXPIRE', key, format('%d', window_end - now))
  end
end

local function mark_used_again(key, used_once)
  for value, ends in pairs(used_once) do
    redis.call('ZADD', key .. ':values', format('%d.5', ends), value)
  end
end

-- When the key's ban ends, or 0. Then its length, if it has only now started.
local function meet_ban(key, time, most, may_start)
  local ends, strikes = string.match(redis.call('GET', key .. ':ban') or '0 0', '(%d+) (%d+)')
  if tonumber(ends) > now then
    return tonumber(ends), 0
  elseif not may_start then
    return 0, 0
  end
  strikes = most > 0 and min(strikes, 40) or 0
  local length = min(time * 2 ^ strikes, max(most, time))
  redis.call('SET', key .. ':ban', format('%d %d', now + length, strikes + 1), 'PX', format('%d', length + most))
  return now + length, length
end
