-- One step in the life of an idempotency record. Returns {answer, records, bytes used, detail}.
--
-- record    hash: fingerprint, the attempt's token and, once finished, the sealed response
-- owned     sorted set: the owner's record names, by expiry
-- expiries  sorted set: all record names, by expiry
-- ledger    hash: for each name "owner unconfirmed bytes", and the bytes of each owner, of
--           "unconfirmed" and of "all". It outlasts a record, whose bytes a sweep takes off.
local record, owned, expiries, ledger = unpack(KEYS)
local action, name, owner, unconfirmed, fingerprint, token = unpack(ARGV, 1, 6)
local ttl, lock_timeout, per_key = tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9])
local size, share, reserved, response = tonumber(ARGV[10]), tonumber(ARGV[11]), tonumber(ARGV[12]), ARGV[13]

-- What a record is charged beside its response, as in shared memory.
local OVERHEAD = 128
local SWEEP_STEP = 64

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function whole(number)
  return string.format('%.0f', number)
end

local function bytes_of(account)
  return tonumber(redis.call('HGET', ledger, account)) or 0
end

local function answer(word, detail)
  return { word, redis.call('ZCARD', expiries), bytes_of('all'), detail or 0 }
end

local function charge(its_owner, is_unconfirmed, bytes)
  for _, account in ipairs({ 'all', its_owner, is_unconfirmed == '1' and 'unconfirmed' or nil }) do
    if redis.call('HINCRBY', ledger, account, whole(bytes)) <= 0 then
      redis.call('HDEL', ledger, account)
    end
  end
end

local function strike(its_name)
  local line = redis.call('HGET', ledger, its_name)
  if line then
    local its_owner, is_unconfirmed, bytes = string.match(line, '(%x+) (%d) (%d+)')
    charge(its_owner, is_unconfirmed, -bytes)
    redis.call('HDEL', ledger, its_name)
  end
  redis.call('ZREM', expiries, its_name)
end

local function expired(set)
  return redis.call('ZRANGEBYSCORE', set, '-inf', whole(now), 'LIMIT', 0, SWEEP_STEP)
end

local function sweep()
  for _, its_name in ipairs(expired(expiries)) do
    strike(its_name)
  end
  for _, its_name in ipairs(expired(owned)) do
    redis.call('ZREM', owned, its_name)
  end
end

local function hold(duration)
  local expiry = whole(now + duration)
  redis.call('ZADD', owned, expiry, name)
  redis.call('ZADD', expiries, expiry, name)
  redis.call('PEXPIREAT', record, expiry)
  for _, key in ipairs({ owned, expiries, ledger }) do
    if redis.call('PTTL', key) < duration then
      redis.call('PEXPIREAT', key, expiry)
    end
  end
end

local function write(bytes, duration, ...)
  redis.call('HSET', record, 'fingerprint', fingerprint, 'token', token, ...)
  strike(name)
  redis.call('HSET', ledger, name, owner .. ' ' .. unconfirmed .. ' ' .. whole(bytes))
  charge(owner, unconfirmed, bytes)
  hold(duration)
end

-- The limit that forbids `bytes` more, leaving out `own` running records (0 or 1).
local function spent_limit(bytes, own)
  local own_bytes = own * (OVERHEAD + reserved)
  if per_key > 0 and redis.call('ZCOUNT', owned, '(' .. whole(now), '+inf') - own >= per_key then
    return 'owner'
  elseif per_key == 0 and bytes_of(owner) - own_bytes >= share then
    return 'owner'
  elseif unconfirmed == '1' and bytes_of('unconfirmed') - own_bytes >= share then
    return 'unconfirmed'
  elseif bytes_of('all') - own_bytes + bytes > size then
    return 'zone'
  end
end

local function wait_for(set)
  local first = redis.call('ZRANGE', set, 0, 0, 'WITHSCORES')
  return math.max((tonumber(first[2]) or now) - now, 0)
end

local found = redis.call('HMGET', record, 'fingerprint', 'token', 'response')
local is_own = found[2] == token

if action == 'begin' then
  if found[1] and found[1] ~= fingerprint then
    return answer('mismatch')
  elseif found[3] then
    return answer('recorded', found[3])
  elseif found[1] then
    return answer(is_own and 'begun' or 'running')
  end
  sweep()
  local limit = spent_limit(OVERHEAD + reserved, 0)
  if limit then
    return answer(limit, wait_for(limit == 'owner' and owned or expiries))
  end
  write(OVERHEAD + reserved, lock_timeout)
  return answer('begun')
elseif action == 'finish' then
  if found[1] and not is_own then
    return answer('lost')
  elseif not found[3] then
    if #response > reserved and spent_limit(OVERHEAD + #response, is_own and 1 or 0) then
      return answer('no room')
    end
    write(OVERHEAD + #response, ttl, 'response', response)
  end
  return answer('recorded')
elseif is_own and not found[3] then
  if action == 'renew' then
    hold(lock_timeout)
  else
    redis.call('DEL', record)
    redis.call('ZREM', owned, name)
    strike(name)
  end
end
return answer('done')
