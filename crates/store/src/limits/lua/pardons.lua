-- A pardon that has waited for this server clears only what was charged before it was given. So in a zone with `forgive=`,
-- KEY:charges lists a key's latest charges, as "TIME ENDS UNITS" and the values of `distinct=` that they paid for.

local MAX_CHARGES = 128

-- After the counter is saved.
local function note_charge(counter, units, made)
  if units > 0 then
    local list, values = counter.key .. ':charges', table.concat(counter.new_values or {}, ' ')
    redis.call('LPUSH', list, format('%d %d %d %s', made, counter.ends, units, values))
    redis.call('LTRIM', list, 0, MAX_CHARGES - 1)
    redis.call('PEXPIRE', list, format('%d', redis.call('PTTL', counter.key)))
  end
end

-- If the key has charges from after that moment, clears all but those and gives true.
local function keep_later_charges(key, moment)
  local kept, values, count = {}, {}, 0
  for _, charge in ipairs(redis.call('LRANGE', key .. ':charges', 0, -1)) do
    local made, ends, units, its_values = string.match(charge, '(%d+) (%d+) (%d+)(.*)')
    if tonumber(made) > moment then
      ends, count = tonumber(ends), count + 1
      kept[ends] = (kept[ends] or 0) + units
      for value in string.gmatch(its_values, '%x+') do
        values[value] = end_of_value(key, value)
      end
    end
  end
  -- If all that are listed came later, the list may have dropped more such.
  if count == 0 or count == MAX_CHARGES then
    return count > 0
  end
  local latest = load_best(key, function(it)
    return select(2, written(it))
  end)
  latest.spent = min(latest.spent, kept[latest.ends] or 0)
  for _, other in ipairs(latest.others) do
    other.spent = min(other.spent, kept[other.ends] or 0)
  end
  save(latest)
  local left = redis.call('PTTL', key .. ':values')
  redis.call('DEL', key .. ':values')
  for value, ends in pairs(values) do
    redis.call('ZADD', key .. ':values', format('%.1f', ends), value)
  end
  redis.call('PEXPIRE', key .. ':values', format('%d', left))
  return true
end
