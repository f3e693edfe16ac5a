-- ARGV[1] names the operation. They share one script so that none can be overtaken by a later call
-- while it waits for its script to load. See script.rs for the arguments and replies.

local operation = ARGV[1]
local WEEK, REMEMBERED = 604800000, 600000
local UNCHARGED, CHARGED, EXCEEDED, HELD = 0, 1, 2, 3
-- A letter of mail.rs: its mark is the last key, and its operation the last argument. State files
-- keep letters, so the arguments of their operations are a stored format.
if operation == 'once' then
  if not redis.call('SET', KEYS[#KEYS], 1, 'NX', 'PX', WEEK) then
    return
  end
  operation = table.remove(ARGV)
end
-- Packed, because parsing numbers from text would be much of this script's time.
local REQUEST, CLAIM = '<dB', '<sdddddddBBs'

-- The limiter's decide, for one request after another: check each of its claims, and only then charge them.
if operation == 'decide' then
  local keys, requests, record, unpack = KEYS, ARGV[2], ARGV[4], struct.unpack
  local reply, counters, first, at = { now }, {}, 1, 1
  -- Its node has stopped waiting, and has counted these requests itself.
  -- The record is no declared key, and may fail: Cluster runs no script with a missing key while its slot moves.
  if now > tonumber(ARGV[3]) or record and redis.pcall('EXISTS', record) == 1 then
    return reply
  end
  local extra_numbers, has_charged = {}, false
  while at <= #requests do
    local count, was_refused_in_dry_run, claims = unpack(REQUEST, requests, at)
    local refused, refused_in_dry_run = false, was_refused_in_dry_run == 1
    at = claims
    for index = first, first + count - 1 do
      local kind, capacity, a, b, c, period, _, needs, dry_run, _, text, after = unpack(CLAIM, requests, at)
      local spent, ends, unit, outcome = 0, 0, 1, UNCHARGED
      local ban_time, longest_ban, has_values, values, ban_at, hold, held_at
      if kind == 'concurrency' then
        spent = in_flight(keys[index])
        -- With `queue=`, these are its node and what that holds.
        if a > 0 then
          spent = spent + nodes_ahead(keys[index], a, b, spent)
        end
      else
        local counter = load_under(keys[index], kind, capacity, a, b, c, period)
        counters[index], spent, ends, unit = counter, taken(counter) + (counter.besides or 0), counter.ends, counter.unit
        if text ~= '' and string.sub(text, 1, 1) == '(' then
          counter.hold, hold, text = string.match(text, '%((%x+:(%d+))%)(.*)')
          held_at = #extra_numbers + 1
          extra_numbers[held_at] = 0
        end
        if text ~= '' then
          ban_time, longest_ban, has_values, values = string.match(text, '(%d+) (%d+) (%d)(.*)')
          ban_at = #extra_numbers + 1
          extra_numbers[ban_at], extra_numbers[ban_at + 1] = 0, 0
        end
        if has_values == '1' then
          counter.new_values, counter.used_once = sort_values(keys[index], values, ends, extra_numbers)
          needs = min(needs, 1) * #counter.new_values
        end
      end
      if needs > 0 and spent + needs * unit > capacity then
        local counter = counters[index] or {}
        ends, counter.changed = counter.refused_until or counter.carried_until or ends, counter.changed or counter.is_upgrade
        outcome, ends = EXCEEDED, counter.counted and freed_at(counter, spent + needs - capacity) or ends
      elseif hold then
        extra_numbers[held_at] = in_flight(keys[index] .. ':held')
        if needs > 0 and dry_run == 0 and spent + (extra_numbers[held_at] + hold) * unit > capacity then
          outcome = HELD
        end
      end
      if ban_time and ban_time ~= '0' then
        local may_start = outcome == EXCEEDED and needs * unit <= capacity and (not hold or spent + unit > capacity)
        extra_numbers[ban_at], extra_numbers[ban_at + 1] = meet_ban(keys[index], tonumber(ban_time), tonumber(longest_ban), may_start)
        outcome = extra_numbers[ban_at] > 0 and EXCEEDED or outcome
      end
      if outcome >= EXCEEDED then
        refused, refused_in_dry_run = refused or dry_run == 0, refused_in_dry_run or dry_run == 1
      end
      reply[3 * index - 1], reply[3 * index], reply[3 * index + 1], at = spent, ends, outcome, after
    end
    for index = first, first + count - 1 do
      local _, _, node, _, _, _, cost, _, dry_run, may_be_forgiven, slot, after = unpack(CLAIM, requests, claims)
      local counter = counters[index]
      if refused or refused_in_dry_run and dry_run == 1 then
        cost = 0
      else
        reply[3 * index + 1] = CHARGED
        if counter and counter.hold and cost_of(counter.hold) ~= '0' then
          hold_slot(keys[index] .. ':held', counter.hold)
        end
        if counter and counter.used_once then
          mark_used_again(keys[index], counter.used_once)
        end
      end
      if cost > 0 and counter and counter.new_values then
        cost = #counter.new_values
        mark_values(keys[index], counter.new_values, counter.ends)
      end
      if counter and (cost > 0 or counter.changed) then
        counter.spent, has_charged = counter.spent + cost * counter.unit, has_charged or cost > 0
        save(counter)
        if may_be_forgiven == 1 then
          note_charge(counter, cost * counter.unit, now)
        end
      elseif cost > 0 then
        hold_slot(keys[index], slot)
        if node > 0 then
          leave_line(keys[index], node)
        end
      end
      claims = after
    end
    first, at = first + count, claims
  end
  for _, number in ipairs(extra_numbers) do
    reply[#reply + 1] = number
  end
  -- For 'undo'. Its node deletes this once it has the reply.
  if has_charged then
    redis.pcall('SET', record, cmsgpack.pack(reply), 'PX', '604800000')
  end
  return reply

-- A cost that needs no room. It was made at a time, in a window that `ends`, and counts only there.
elseif operation == 'charge' then
  local cost, made, ends = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
  local kind, capacity, a, b, c, period, _, _, _, may_be_forgiven = struct.unpack(CLAIM, ARGV[5])
  if kind ~= 'rate' and ends <= now then
    return
  end
  local counter = load_under(KEYS[1], kind, capacity, a, b, c, period)
  if kind == 'sliding' and ends < counter.ends then
    counter = load_best(KEYS[1], ending_at(ends))
    counter.ends, counter.period = ends, period > 0 and period or nil
  elseif kind == 'window' and taken(counter) == 0 then
    counter.ends = min(counter.ends, ends)
  end
  if ARGV[6] then
    local new, used_once = sort_values(KEYS[1], table.concat(ARGV, ' ', 6), counter.ends, {})
    cost, counter.new_values = #new, new
    mark_used_again(KEYS[1], used_once)
    mark_values(KEYS[1], new, counter.ends)
  end
  -- A second is allowed for the way here, and for the node's guess at this clock.
  local units = max(0, cost * counter.unit - max(0, now - made - 1000) * counter.drain)
  counter.spent = counter.spent + units
  save(counter)
  if may_be_forgiven == 1 then
    note_charge(counter, units, made)
  end

-- The limiter's Claim::refundable: what has drained, or belongs to a past window, stays.
elseif operation == 'give_back' or operation == 'undo' then
  local kind, capacity, drain, unit, c, period, cost = struct.unpack(CLAIM, ARGV[2])
  local values, spent, charged_at, ends = { unpack(ARGV, 7) }
  if operation == 'give_back' then
    cost, spent, charged_at, ends = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
  else
    -- One claim of a decision whose reply its node never had. A record that is empty keeps the decision from running.
    local record, answer, flags, letters = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
    local reply, undone = cmsgpack.unpack(redis.call('GET', record) or '')
    undone = (undone or 0) + 1
    if reply and undone < letters then
      redis.call('SET', record, cmsgpack.pack(reply, undone), 'PX', WEEK)
    else
      redis.call('SET', record, '', 'PX', REMEMBERED)
    end
    if not reply or reply[answer + 2] ~= CHARGED then
      return
    end
    if values[1] then
      local new = {}
      for index, value in ipairs(values) do
        new[#new + 1] = reply[flags + index] == 1 and value or nil
      end
      values, cost = new, #new
    end
    spent, charged_at, ends = reply[answer] + cost * unit, reply[1], reply[answer + 1]
  end
  local counter = kind == 'sliding' and load_best(KEYS[1], ending_at(ends))
    or load(KEYS[1], kind, capacity, drain, unit, c, period)
  local units = 0
  if values[1] then
    -- A value's own mark says where it counts, which need not be a window that its node has opened alone.
    for _, value in ipairs(ends > now and values or {}) do
      local its_end = end_of_value(KEYS[1], value)
      if its_end % 1 == 0 then
        redis.call('ZREM', KEYS[2], value)
        units = units + (its_end > 0 and (its_end == counter.ends or counter.ends == ends) and 1 or 0)
      end
    end
  elseif kind == 'rate' then
    units = min(cost * unit, max(0, spent - max(0, now - charged_at) * drain))
    units = floor(units * (counter.unit / unit))
  elseif counter.ends == ends then
    -- Not so once the key was forgiven or its limit changed: that may be a later window.
    units = cost
  end
  if units > 0 then
    counter.spent = max(0, counter.spent - units)
    save(counter)
  end

elseif operation == 'lease' then
  -- So much of the room at most, so that what an idle node holds is not missed.
  local SHARE = 16
  -- Its holder has stopped waiting, and has ended the lease.
  if redis.call('EXISTS', KEYS[2]) == 1 then
    return
  end
  local holder, used, kept = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
  local needed, wanted = tonumber(ARGV[5]), tonumber(ARGV[6])
  local kind, capacity, a, b, c, period, _, _, _, may_be_forgiven = struct.unpack(CLAIM, ARGV[7])
  -- A lease that is only handed back must not bring its old limit with it.
  local counter = (wanted > 0 and load_under or load)(KEYS[1], kind, capacity, a, b, c, period)
  counter.leases = counter.leases or {}
  local held = counter.leases[holder] and counter.leases[holder].count or 0
  local granted_before = tonumber(ARGV[8])
  if held == 0 and kind ~= 'rate' and counter.ends == tonumber(ARGV[9]) and counter.spent >= granted_before then
    -- Its block has lapsed, and so counts as spent, but its holder was only slow.
    held, counter.spent, counter.leased = granted_before, counter.spent - granted_before, counter.leased + granted_before
  end
  used = min(used, held)
  counter.spent, counter.leased, counter.leases[holder] = counter.spent + used * counter.unit, counter.leased - held, nil

  local spent = taken(counter)
  local room = max(0, floor((capacity - spent) / counter.unit))
  local granted = max(min(kept, held - used), min(needed, room), min(wanted, floor(room / SHARE)))
  if granted > 0 then
    counter.leases[holder], counter.leased = { count = granted, expiry = now + LEASE_TTL }, counter.leased + granted
  end
  if granted == 0 and counter.carried_until then
    return { now, spent, counter.carried_until, 0 }
  end
  redis.call('SET', KEYS[2], format('%d', used + granted - held), 'PX', WEEK)
  save(counter)
  if may_be_forgiven == 1 then
    note_charge(counter, used * counter.unit, now)
  end
  return { now, spent, counter.ends, granted }

-- The second key holds what the last renewal added to the holder's blocks, if that has run.
elseif operation == 'end_lease' then
  local holder, ends, added = ARGV[2], tonumber(ARGV[4]), tonumber(redis.call('GET', KEYS[2]) or 0)
  local kind, capacity, a, b, c, period = struct.unpack(CLAIM, ARGV[5])
  local counter = load(KEYS[1], kind, capacity, a, b, c, period)
  local held = counter.leases and counter.leases[holder] and counter.leases[holder].count or 0
  redis.call('SET', KEYS[2], 0, 'PX', REMEMBERED)
  -- A block that has lapsed counts as spent, and a rate has been draining it since.
  if held > 0 or kind ~= 'rate' and (counter.ends == ends or ends == 0) then
    if held > 0 then
      counter.leases[holder], counter.leased = nil, counter.leased - held
    end
    counter.spent = max(0, counter.spent + (held - ARGV[3] - added) * counter.unit)
    save(counter)
  end

-- A sum that has waited on a node: what it has counted alone, what it has refunded of that, or of charges that were made here.
elseif operation == 'add' or operation == 'subtract' or operation == 'refund' then
  local spent, ends, drain, unit = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
  -- The time is only given in a zone with `forgive=`.
  local period, layout, made = tonumber(ARGV[6]), ARGV[7], tonumber(ARGV[8])
  if drain > 0 or ends > now then
    -- Where a period is not known, the window that ends nearest, among those that could be as long.
    local function in_window(it)
      local known = it.period or period
      local may_be_own = (period == 0 or not it.period) and (known == 0 or known / 2 >= max(ends, it.ends) - now)
      return it.period == period and 2 or (may_be_own or it.ends == ends) and 1 / (1 + math.abs(it.ends - ends)) or 0
    end
    local rank = layout == 'parts' and ending_at(ends) or drain > 0 and at_pace(drain, unit) or in_window
    local counter = layout == 'one' and parse(KEYS[1], redis.call('GET', KEYS[1])) or load_best(KEYS[1], rank)
    if operation == 'refund' and (taken(counter) == 0 or counter.ends > ends) then
      return
    elseif taken(counter) == 0 then
      counter.ends, counter.drain, counter.unit, counter.period = ends, drain, unit, period > 0 and period or nil
    end
    -- A draining worker's refund can overtake its charge, which has moved to the new workers' table.
    local early, field = KEYS[1] .. ':early', format('%d %d', period, unit)
    local refunded = tonumber(redis.call('HGET', early, field) or 0)
    if operation == 'add' then
      spent, refunded = max(0, spent - refunded), max(0, refunded - spent)
    elseif operation == 'subtract' and redis.call('HEXISTS', early, 'forgiven') == 0 then
      refunded = refunded + max(0, spent - floor(counter.spent * (unit / counter.unit)))
    end
    if refunded > 0 then
      redis.call('HSET', early, field, format('%d', refunded))
      redis.call('PEXPIRE', early, format('%d', drain > 0 and ceil(refunded / drain) or ends - now))
    else
      redis.call('HDEL', early, field)
    end
    local units = ceil(spent * (counter.unit / unit))
    counter.spent = max(0, counter.spent + (operation == 'add' and units or -units))
    save(counter)
    if made and operation == 'add' then
      note_charge(counter, units, made)
    end
  end

-- One that a node has started alone.
elseif operation == 'ban' then
  local ends, most = tonumber(ARGV[2]), tonumber(ARGV[3])
  local known_end, strikes = string.match(redis.call('GET', KEYS[1]) or '0 0', '(%d+) (%d+)')
  if ends > tonumber(known_end) and ends + most > now then
    -- Bans that overlap are one.
    strikes = strikes + (tonumber(known_end) > now and 0 or 1)
    redis.call('SET', KEYS[1], format('%d %d', ends, strikes), 'PX', format('%d', ends + most - now))
  end

-- The policy's warnings.rs. The second key holds the highest share that the fleet has warned of in this window.
elseif operation == 'warn' then
  local kind, capacity, a, b, c, period = struct.unpack(CLAIM, ARGV[2])
  local reached, ends = tonumber(ARGV[3]), tonumber(ARGV[4])
  -- With the zone's shares, the count here decides.
  if ARGV[5] then
    local counter = load_under(KEYS[1], kind, capacity, a, b, c, period)
    local spent = counter.spent + (counter.besides or 0)
    reached, ends = 0, counter.ends
    for index = 5, #ARGV do
      reached = spent > 0 and spent * 100 >= ARGV[index] * capacity and tonumber(ARGV[index]) or reached
    end
  end
  if ends <= now then
    return { 0, ends, 0 }
  end
  local before = tonumber(redis.call('GET', KEYS[2]) or 0)
  if reached > before then
    redis.call('SET', KEYS[2], format('%d', reached), 'PX', format('%d', ends - now))
  end
  return { reached, ends, before }

-- For an answer to that which no request was left to take.
elseif operation == 'unwarn' then
  local left = redis.call('PTTL', KEYS[1])
  if left > 0 and redis.call('GET', KEYS[1]) == ARGV[2] then
    redis.call('SET', KEYS[1], ARGV[3], 'PX', format('%d', left))
  end

elseif operation == 'hold' then
  if now > tonumber(ARGV[2]) then
    return now
  end
  for index = 3, #ARGV do
    hold_slot(KEYS[1], ARGV[index])
  end

elseif operation == 'release' then
  release_slot(KEYS[1], ARGV[2])

elseif operation == 'wait' then
  return wait_in_line(KEYS[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5]))

elseif operation == 'look_up' then
  if ARGV[2] == 'concurrency' then
    return { in_flight(KEYS[1]), 0, 0, 1, 0 }
  end
  local counter = load_best(KEYS[1], function(it)
    return select(2, written(it))
  end)
  for _, part in ipairs(ARGV[2] == 'sliding' and counter.others or {}) do
    counter.spent = counter.spent + taken(part)
  end
  return { taken(counter), counter.ends, counter.drain, counter.unit, in_flight(KEYS[2]) }

elseif operation == 'counters' then
  local counters = {}
  for value in string.gmatch(redis.call('GET', KEYS[1]) or '', '[^|]+') do
    local counter = parse(KEYS[1], value)
    counters[#counters + 1] = { taken(counter), counter.ends, counter.drain, counter.unit }
  end
  return counters

elseif operation == 'forgive' then
  if now <= tonumber(ARGV[2]) and not keep_later_charges(KEYS[1], tonumber(ARGV[3])) then
    local early, left = KEYS[1] .. ':early', redis.call('PTTL', KEYS[1])
    redis.call('DEL', KEYS[1], KEYS[2], KEYS[3], KEYS[1] .. ':charges', early)
    -- The refund of a request that is still running is not ahead of its charge: that is forgiven.
    if left > 0 then
      redis.call('HSET', early, 'forgiven', 1)
      redis.call('PEXPIRE', early, min(left, REMEMBERED))
    end
  end
  return now
end
