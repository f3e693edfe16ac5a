-- The limiter's keyval.rs: a hash of entries, and a sorted set of when each may go. Each reply starts with the time.
--
-- A keyval that nodes copy also has a sorted set of when each entry last changed. It counts by the revision, "EPOCH NUMBER",
-- which all such keyvals of a fleet share. A removed entry stays for a while, so that every node learns of that.
--
-- NUMBER jumps to the time of each change, and a sorted set keeps the latest jumps. A node whose number lies within one has
-- seen changes that this server has lost, as when it has gone back to an older save.

local entries, expiries, changes, revision, missed, jumps = unpack(KEYS)
local operation, format = ARGV[1], string.format
local STEP, MAX_JUMPS = 200, 4096

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local new_epoch = format('%d%06d', time[1], time[2])
local reply = { format('%d', now) }

local function add(value)
  reply[#reply + 1] = value or ''
end

local function read_revision()
  local epoch, number = string.match(redis.call('GET', revision) or '0 0', '(%d+) (%d+)')
  return epoch, tonumber(number)
end

local function note_change(field)
  local epoch, number = read_revision()
  local later = format('%d', math.max(number + 1, tonumber(new_epoch)))
  redis.call('SET', revision, format('%s %s', epoch == '0' and new_epoch or epoch, later))
  redis.call('ZADD', changes, later, field)
  redis.call('ZADD', jumps, later, format('%d', number))
  redis.call('ZREMRANGEBYRANK', jumps, 0, -MAX_JUMPS - 1)
end

local function drop_expired()
  local fields = redis.call('ZRANGEBYSCORE', expiries, '-inf', reply[1], 'LIMIT', 0, STEP)
  if fields[1] then
    redis.call('HDEL', entries, unpack(fields))
    redis.call('ZREM', expiries, unpack(fields))
    redis.call('ZREM', changes, unpack(fields))
  end
end

local function keep_until(key, expiry)
  if redis.call('PTTL', key) < expiry - now then
    redis.call('PEXPIREAT', key, format('%d', expiry))
  end
end

if operation == 'read' or operation == 'read_with_revision' then
  if operation ~= 'read' then
    local epoch, number = read_revision()
    add(epoch)
    add(format('%d', number))
  end
  for index = 2, #ARGV do
    add(redis.call('HGET', entries, ARGV[index]))
  end

-- Past the deadline, its node has stopped waiting and reported a failure.
elseif operation == 'swap' and now <= tonumber(ARGV[2]) then
  local capacity, afterlife, is_copied, latest = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[4] ~= '0', 0
  drop_expired()
  for index = 5, #ARGV, 4 do
    local field, old, new, expiry = ARGV[index], ARGV[index + 1], ARGV[index + 2], tonumber(ARGV[index + 3])
    local found = redis.call('HGET', entries, field) or ''
    if found ~= old then
      add('changed')
    elseif not is_copied and found == '' and redis.call('HLEN', entries) >= capacity and expiry > now then
      redis.call('SETNX', missed, 1)
      keep_until(missed, expiry)
      add('full')
    else
      redis.call('HSET', entries, field, new)
      redis.call('ZADD', expiries, is_copied and math.max(expiry, now) + afterlife or expiry, field)
      if is_copied then
        note_change(field)
      else
        latest = math.max(latest, expiry, now + 1)
      end
      add('done')
    end
  end
  if latest > 0 then
    keep_until(entries, latest)
    keep_until(expiries, latest)
  end

-- A report counts its additions, and keeps for each node the tally that it has told it. A node that knows of a higher one
-- has seen what this server has lost. A node that is overdue may be counting alone.
elseif operation == 'attend' then
  local PATIENCE, DAY = 4000, 86400000
  local node, presence, gap_until, kept_until = ARGV[2], ARGV[3], tonumber(ARGV[5]), tonumber(ARGV[6])
  local tally, told, due = entries .. ':tally', entries .. ':node:' .. node, entries .. ':due'
  local life = math.max(kept_until - now, DAY)
  if tonumber(redis.call('GET', told) or 0) < tonumber(ARGV[4]) then
    gap_until = math.max(gap_until, kept_until)
  end
  if gap_until > now then
    redis.call('SETNX', missed, 1)
    keep_until(missed, gap_until)
  end
  add(format('%d', (redis.call('GET', tally) or 0) + 1))
  redis.call('SET', told, reply[2], 'PX', format('%d', life + DAY))
  if presence == 'leaving' then
    redis.call('ZREM', due, node)
  else
    redis.call('ZADD', due, format('%d', presence == 'level' and now + PATIENCE or now), node)
  end
  redis.call('ZREMRANGEBYSCORE', due, '-inf', format('%d', now - life))
  keep_until(due, now + life)
  keep_until(tally, now + life + DAY)
  local is_overdue = redis.call('ZCOUNT', due, '-inf', reply[1]) > 0
  local left = redis.call('PTTL', missed)
  -- Rounded down, as the server's clock moves on while this runs.
  add(format('%d', is_overdue and now + 2 * life or left > 0 and now + left - 10 or 0))

-- All or nothing, in a keyval that nodes copy. A field without a new entry is only compared.
elseif operation == 'commit' and now <= tonumber(ARGV[2]) then
  for index = 4, #ARGV, 4 do
    if (redis.call('HGET', entries, ARGV[index]) or '') ~= ARGV[index + 1] then
      add('changed')
      return reply
    end
  end
  drop_expired()
  for index = 4, #ARGV, 4 do
    local field, new, expiry = ARGV[index], ARGV[index + 2], tonumber(ARGV[index + 3])
    if new ~= '' then
      redis.call('HSET', entries, field, new)
      redis.call('ZADD', expiries, math.max(expiry, now) + tonumber(ARGV[3]), field)
      note_change(field)
    end
  end
  add('done')

elseif operation == 'renew' then
  local epoch, number = read_revision()
  if epoch == ARGV[2] then
    redis.call('SET', revision, format('%s %d', new_epoch, number))
  end

elseif operation == 'scan' then
  local found = redis.call('HSCAN', entries, ARGV[2], 'COUNT', 2 * STEP)
  add(found[1])
  add(tostring(redis.call('EXISTS', missed)))
  for index = 2, #found[2], 2 do
    add(found[2][index])
  end

elseif operation == 'changes' then
  local epoch, number = read_revision()
  local jumped_from = redis.call('ZRANGEBYSCORE', jumps, '(' .. ARGV[2], '+inf', 'LIMIT', 0, 1)[1]
  if epoch == ARGV[3] and jumped_from and tonumber(jumped_from) < tonumber(ARGV[2]) then
    epoch = new_epoch
    redis.call('SET', revision, format('%s %d', epoch, number))
  end
  local found = redis.call('ZRANGEBYSCORE', changes, '(' .. ARGV[2], '+inf', 'WITHSCORES', 'LIMIT', 0, STEP)
  add(epoch)
  add(format('%d', #found == 2 * STEP and tonumber(found[#found]) or number))
  add(#found == 2 * STEP and '1' or '0')
  for index = 1, #found, 2 do
    add(redis.call('HGET', entries, found[index]))
  end
end
return reply
