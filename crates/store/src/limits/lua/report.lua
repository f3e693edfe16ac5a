-- Adds rows to a report, as the limiter's keyval/usage.rs does. The keys are those of keyval.lua.
--
-- After an entry's head and its label, a row is all numbers of seven bits to a byte.
if operation == 'report' then
  local HEAD, MAX_PARTS = 19, 18
  local entries, expiries, missed, tally = KEYS[1], KEYS[2], KEYS[3], KEYS[1] .. ':tally'
  local byte, bytes, at = string.byte

  local function number()
    local value, scale = 0, 1
    while true do
      local next = bytes[at] or 0
      at = at + 1
      if next < 128 then
        return value + next * scale
      end
      value, scale = value + (next - 128) * scale, scale * 128
    end
  end

  local function put(value)
    while value >= 128 do
      local low = value % 128
      bytes[at], at, value = low + 128, at + 1, (value - low) / 128
    end
    bytes[at], at = value, at + 1
  end

  local function read_window()
    local ends, used = number(), number()
    local limit = number() == 1 and number()
    return { ends = ends, used = used, limit = limit, credit = number(), period = number(), since = 0, longest = 0, forgiven = 0 }
  end

  local function read_history(window)
    local since = number()
    window.since = since > 0 and since or max(0, window.ends - floor(window.period / 20) * 9)
    window.longest, window.forgiven = max(number(), window.period), number()
  end

  local function after_label(entry)
    local length, high = byte(entry, HEAD + 1, HEAD + 2)
    return length < 128 and HEAD + 2 + length or HEAD + 3 + length - 128 + 128 * high
  end

  local function read(entry)
    local start = after_label(entry)
    bytes, at = { byte(entry, start, -1) }, 1
    local row = { label = string.sub(entry, HEAD + 1, start - 1), is_overridden = number(), parts = {} }
    row.expiry, row.latest, row.before = struct.unpack('<I8', entry, HEAD - 7), read_window(), read_window()
    read_history(row.latest)
    read_history(row.before)
    for index = 1, number() do
      row.parts[index] = { number(), number() }
    end
    return row
  end

  local function write(row, head)
    local windows = { row.latest, row.before }
    bytes, at = { row.is_overridden }, 2
    for _, window in ipairs(windows) do
      put(window.ends)
      put(window.used)
      put(window.limit and 1 or 0)
      if window.limit then
        put(window.limit)
      end
      put(window.credit)
      put(window.period)
    end
    for _, window in ipairs(windows) do
      put(window.since)
      put(window.longest)
      put(window.forgiven)
    end
    put(#row.parts)
    for _, part in ipairs(row.parts) do
      put(part[1])
      put(part[2])
    end
    return head .. struct.pack('<I8', row.expiry) .. row.label .. string.char(unpack(bytes))
  end

  local function joined(window, more)
    more.ends = more.longest > window.longest and max(window.ends, more.ends) or window.ends
    more.used, more.forgiven = window.used + more.used, window.forgiven + more.forgiven
    more.since, more.longest = min(window.since, more.since), max(window.longest, more.longest)
    return more
  end

  local function add_window(row, more)
    if more.used == 0 then
      return
    elseif more.since >= row.latest.ends then
      row.latest, row.before = more, row.latest
    elseif more.since >= row.before.ends and more.ends > row.latest.since then
      row.latest = joined(row.latest, more)
    elseif more.since >= row.before.ends then
      row.before = more
    elseif more.ends > row.before.since then
      row.before = joined(row.before, more)
    end
  end

  local function add_parts(row, more)
    local all, parts, used = more.parts, {}, 0
    for _, part in ipairs(row.parts[1] and row.parts or { { row.latest.ends, row.latest.used } }) do
      all[#all + 1] = part
    end
    table.sort(all, function(a, b)
      return a[1] < b[1]
    end)
    for _, part in ipairs(all) do
      local last = parts[#parts]
      if part[1] > now and part[2] > 0 then
        used = used + part[2]
        if last and (last[1] == part[1] or #parts == MAX_PARTS) then
          last[1], last[2] = part[1], last[2] + part[2]
        else
          parts[#parts + 1] = part
        end
      end
    end
    more.latest.ends, more.latest.used = max(row.latest.ends, more.latest.ends), used
    row.latest, row.parts = more.latest, parts
  end

  -- Nearly always all is the same up to what was used, and so is the limit after it. That needs no reading of whole rows.
  local NUMBER = '[\128-\255]*[^\128-\255]'
  local ONE_WINDOW, USED = '^.' .. NUMBER .. '()(' .. NUMBER .. ')(\1' .. NUMBER:rep(3) .. ')%z', '^(' .. NUMBER .. ')()'
  local function add_in_place(old, entry)
    local start, more, limit = string.match(entry, ONE_WINDOW, after_label(entry))
    local same = start and string.sub(old, 1, start - 1)
    if same and same == string.sub(entry, 1, start - 1) then
      local used, after = string.match(old, USED, start)
      if string.sub(old, after, after + #limit - 1) == limit then
        bytes, at = { byte(used .. more, 1, -1) }, 1
        local sum = number() + number()
        at = 1
        put(sum)
        return same .. string.char(unpack(bytes, 1, at - 1)) .. string.sub(old, after)
      end
    end
  end

  local function keep_until(key, expiry)
    if redis.call('PTTL', key) < expiry - now then
      redis.call('PEXPIREAT', key, format('%d', expiry))
    end
  end

  local ended = redis.call('ZRANGEBYSCORE', expiries, '-inf', format('%d', now), 'LIMIT', 0, 200)
  if ended[1] then
    redis.call('HDEL', entries, unpack(ended))
    redis.call('ZREM', expiries, unpack(ended))
  end
  -- The fields, and then their rows.
  local count, room = (#ARGV - 3) / 2, ARGV[2] - redis.call('HLEN', entries)
  local slides, found = ARGV[3] == '1', redis.call('HMGET', entries, unpack(ARGV, 4, count + 3))
  local rows, times, latest = {}, {}, now + 1
  for index = 1, count do
    local field, entry, old_expiry = ARGV[index + 3], ARGV[count + index + 3], 0
    local expiry = struct.unpack('<I8', entry, HEAD - 7)
    local sum = found[index] and not slides and add_in_place(found[index], entry)
    if sum then
      entry, old_expiry = sum, expiry
    elseif found[index] then
      local row, more = read(found[index]), read(entry)
      if more.parts[1] then
        add_parts(row, more)
      else
        row.parts = {}
        add_window(row, more.before)
        add_window(row, more.latest)
      end
      old_expiry, expiry = row.expiry, max(row.expiry, expiry)
      row.label, row.is_overridden, row.expiry = #more.label > 1 and more.label or row.label, more.is_overridden, expiry
      entry = write(row, string.sub(entry, 1, HEAD - 8))
    else
      room = room - 1
    end
    if found[index] or room >= 0 then
      rows[#rows + 1], rows[#rows + 2], latest = field, entry, max(latest, expiry)
      if expiry > old_expiry then
        times[#times + 1], times[#times + 2] = format('%d', expiry), field
      end
    elseif expiry > now then
      redis.call('SETNX', missed, 1)
      keep_until(missed, expiry)
    end
  end
  if rows[1] then
    redis.call('HSET', entries, unpack(rows))
  end
  if times[1] then
    redis.call('ZADD', expiries, unpack(times))
    keep_until(entries, latest)
    keep_until(expiries, latest)
  end
  if redis.call('INCR', tally) == 1 then
    keep_until(tally, latest)
  end
end
