-- The steps of the job board. ARGV is the prefix of the board's keys, the prefix that all releases share, a step's name,
-- and the step's arguments.
local board, shared, step = unpack(ARGV)
local orders, priorities, running = board .. ':orders', board .. ':priorities', board .. ':running'
local interactive, warming, bell = board .. ':interactive', board .. ':warming', board .. ':bell'
local MOST_RINGS = 1024
local time = redis.call('TIME')
local now = string.format('%d.%06d', time[1], time[2])

local function claim(key)
  return shared .. ':claim:' .. key
end

local function hold(key, holder, seconds)
  redis.call('SET', claim(key), holder, 'EX', seconds)
  redis.call('ZADD', running, now + seconds, key)
end

local function stop_waiting(key)
  redis.call('ZREM', interactive, key)
  redis.call('ZREM', warming, key)
end

-- Put a job in the queue of its priority, where it keeps any place that it has, and wake one worker node.
local function wait(key, since)
  local is_urgent = redis.call('HGET', priorities, key) == 'interactive'
  if is_urgent then
    redis.call('ZREM', warming, key)
  end
  if redis.call('ZADD', is_urgent and interactive or warming, 'NX', since, key) == 1 then
    redis.call('LPUSH', bell, 1)
    redis.call('LTRIM', bell, 0, MOST_RINGS - 1)
  end
end

local steps = {}

function steps.add(key, order, priority, seconds)
  redis.call('HSETNX', orders, key, order)
  redis.call(priority == 'interactive' and 'HSET' or 'HSETNX', priorities, key, priority)
  if not redis.call('ZSCORE', running, key) then
    wait(key, now)
  end
  -- The board of a compiler that has left the fleet goes away by itself.
  for _, name in ipairs({ orders, priorities, running, interactive, warming, bell }) do
    redis.call('EXPIRE', name, seconds)
  end
end

-- Return the next job's key, its order and the number of this attempt. A job whose lease has ended goes first.
function steps.take(holder, seconds)
  for _, key in ipairs(redis.call('ZRANGE', running, '-inf', now, 'BYSCORE')) do
    redis.call('ZREM', running, key)
    wait(key, 0)
  end
  local key = redis.call('ZPOPMIN', interactive)[1] or redis.call('ZPOPMIN', warming)[1]
  if key then
    hold(key, holder, seconds)
    return { key, redis.call('HGET', orders, key) or '', redis.call('INCR', shared .. ':order:' .. key) }
  end
end

-- Extend a lease. One that ended during an outage is taken up again, unless another node has the job by now.
function steps.renew(key, holder, seconds)
  if (redis.call('GET', claim(key)) or holder) == holder and redis.call('HEXISTS', orders, key) == 1 then
    stop_waiting(key)
    hold(key, holder, seconds)
  end
end

function steps.remove(key)
  redis.call('UNLINK', shared .. ':order:' .. key, shared .. ':blob:module:' .. key, claim(key))
  redis.call('HDEL', orders, key)
  redis.call('HDEL', priorities, key)
  redis.call('ZREM', running, key)
  stop_waiting(key)
end

-- Return the numbers of running jobs, and of waiting jobs at each priority. This step only reads.
function steps.count()
  local abandoned = redis.call('ZCOUNT', running, '-inf', now)
  local urgent = redis.call('ZCARD', interactive) + abandoned
  return { redis.call('ZCARD', running) - abandoned, urgent, redis.call('ZCARD', warming) }
end

function steps.list(priority, count)
  local rows = {}
  for position, key in ipairs(redis.call('ZRANGE', board .. ':' .. priority, 0, count - 1)) do
    rows[position] = { key, redis.call('HGET', orders, key) or '' }
  end
  return rows
end

return steps[step](unpack(ARGV, 4))
