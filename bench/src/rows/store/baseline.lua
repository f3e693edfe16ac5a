-- The usual way to share a rate through Redis: one script call per request, on a pooled connection.
local redis = require "nginx.redis"

local LEAKY_BUCKET = [[
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local empty_at = math.max(tonumber(redis.call('GET', KEYS[1]) or 0), now) + ARGV[1]
if empty_at - now > ARGV[1] * (ARGV[2] + 1) then
  return 0
end
redis.call('SET', KEYS[1], string.format('%d', empty_at), 'PX', math.ceil((empty_at - now) / 1000))
return 1
]]
local DIGEST = ngx.sha1_bin(LEAKY_BUCKET):gsub(".", function(byte) return ("%02x"):format(byte:byte()) end)
local TIMEOUT_MS, IDLE_MS, POOL_SIZE = 30000, 60000, 256

return function(port, key, microseconds_per_request, burst)
  local client = redis:new()
  client:set_timeout(TIMEOUT_MS)
  assert(client:connect("127.0.0.1", port))
  local passed, failure = client:evalsha(DIGEST, 1, key, microseconds_per_request, burst)
  if failure and failure:find("NOSCRIPT") then
    passed, failure = client:eval(LEAKY_BUCKET, 1, key, microseconds_per_request, burst)
  end
  assert(passed, failure)
  client:set_keepalive(IDLE_MS, POOL_SIZE)
  if passed == 0 then
    return ngx.exit(429)
  end
end
