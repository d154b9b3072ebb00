-- The steps of the Redis store that must be atomic. ARGV is the keys' prefix, a step's name, and its arguments as JSON.
local prefix, step, arguments = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
-- The first argument of every step is the name that JAX's eager operations share.
local EAGER = table.remove(arguments, 1)
local counters, used, evictable = prefix .. ':counters', prefix .. ':used', prefix .. ':evictable'

local function name(kind, key)
  return prefix .. ':' .. kind .. ':' .. key
end

-- Put a key in `evictable` if it has an entry and no pins, and otherwise take it out. Eviction then never meets a pin.
local function update_evictable(key)
  local when = redis.call('ZSCORE', used, key)
  if when and redis.call('EXISTS', name('holders', key)) == 0 then
    redis.call('ZADD', evictable, when, key)
  else
    redis.call('ZREM', evictable, key)
  end
end

-- An index has a sorted set for each sort order. The sets for name and target sort by their members' text, which ends
-- in the key. `labels` keeps the text "target name" of each key, for searching and for finding those members again.
-- There are two indexes. 'index' has every entry, and is sorted by last use through `used`. 'unfolded' leaves out the
-- eager operations, and only keeps their keys in its set `folded`.
local INDEXES = { 'index', 'unfolded' }
local KEY_LENGTH = 64

local function index_members(index, key, label)
  local target, module = string.match(label, '^(%S*) (.*)')
  local by_name, by_use = module .. '\0' .. key, index == 'unfolded' and key or nil
  return { name = by_name, target = target .. '\0' .. by_name, size = key, hits = key, used = by_use }
end

local function add_to_index(index, key, label, scores)
  if index == 'unfolded' and label[1] == EAGER then
    redis.call('ZADD', name(index, 'folded'), 0, key)
    return
  end
  local text = label[2] .. ' ' .. label[1]
  redis.call('HSET', name(index, 'labels'), key, text)
  for sort, member in pairs(index_members(index, key, text)) do
    redis.call('ZADD', name(index, sort), scores[sort] or 0, member)
  end
end

local function remove_from_index(index, key)
  redis.call('ZREM', name(index, 'folded'), key)
  local label = redis.call('HGET', name(index, 'labels'), key)
  if label then
    redis.call('HDEL', name(index, 'labels'), key)
    for sort, member in pairs(index_members(index, key, label)) do
      redis.call('ZREM', name(index, sort), member)
    end
  end
end

-- Each index keeps its own copy of the total. A release without that index changes only the original, so a difference
-- between the two shows that the index is out of date.
local function add_bytes(amount)
  redis.call('HINCRBY', counters, 'bytes', amount)
  for _, index in ipairs(INDEXES) do
    redis.call('INCRBY', name(index, 'bytes'), amount)
  end
end

-- Remove an entry. The first command frees memory, because a full Redis lets a script write only if it began that way.
local function remove(key)
  redis.call('UNLINK', name('entry', key), name('chunks', key))
  redis.call('ZREM', evictable, key)
  local size = redis.call('HGET', prefix .. ':sizes', key)
  if size then
    redis.call('HDEL', prefix .. ':sizes', key)
    add_bytes('-' .. size)
  end
  for _, index in ipairs(INDEXES) do
    remove_from_index(index, key)
  end
  return redis.call('ZREM', used, key)
end

-- Remove an alias, unless it has since been pointed at another key.
local function remove_alias(digest, key)
  if redis.call('GET', name('alias', digest)) == key then
    redis.call('UNLINK', name('alias', digest))
  end
end

local function record_activity(changes)
  for counter, amount in pairs(changes.counts) do
    redis.call('HINCRBY', counters, counter, amount)
  end
  for slot, seconds in pairs(changes.slots) do
    local history = name('history', slot)
    for counter, amount in pairs(changes.counts) do
      redis.call('HINCRBY', history, counter, amount)
    end
    for gauge, reading in pairs(changes.peaks) do
      if tonumber(reading) > tonumber(redis.call('HGET', history, gauge) or -1) then
        redis.call('HSET', history, gauge, reading)
      end
    end
    redis.call('EXPIRE', history, seconds)
  end
  for _, note in ipairs(changes.notes) do
    redis.call('LPUSH', name('journal', note[1]), note[2])
    redis.call('LTRIM', name('journal', note[1]), 0, changes.journal_length - 1)
  end
end

local steps = {}

function steps.write(changes)
  record_activity(changes)
  for position, entry in ipairs(changes.entries) do
    local key, staged, size, label = unpack(entry)
    if redis.call('EXISTS', staged) == 1 then
      remove(key)
      redis.call('RENAME', staged, name('chunks', key))
      redis.call('PERSIST', name('chunks', key))
      redis.call('HSET', name('entry', key), 'record', ARGV[3 + position], 'hits', 0)
      redis.call('HSET', prefix .. ':sizes', key, size)
      redis.call('ZADD', used, changes.now, key)
      add_bytes(size)
      for _, index in ipairs(INDEXES) do
        add_to_index(index, key, label, { size = size, used = changes.now })
      end
      update_evictable(key)
    end
  end
  for digest, key in pairs(changes.aliases) do
    if redis.call('SET', name('alias', digest), key, 'EX', changes.alias_seconds, 'GET') ~= key then
      if redis.call('LPUSH', name('aliases', key), digest) > changes.aliases_per_key then
        remove_alias(redis.call('RPOP', name('aliases', key)), key)
      end
    end
    redis.call('EXPIRE', name('aliases', key), changes.alias_seconds)
  end
  for key, hits in pairs(changes.uses) do
    if redis.call('EXISTS', name('entry', key)) == 1 then
      local total = redis.call('HINCRBY', name('entry', key), 'hits', hits)
      for _, index in ipairs(INDEXES) do
        redis.call('ZADD', name(index, 'hits'), 'XX', total, key)
      end
      redis.call('ZADD', name('unfolded', 'used'), 'XX', changes.now, key)
      redis.call('ZADD', used, changes.now, key)
      update_evictable(key)
    end
  end
end

function steps.delete(key)
  for _, digest in ipairs(redis.call('LRANGE', name('aliases', key), 0, -1)) do
    remove_alias(digest, key)
  end
  redis.call('UNLINK', name('aliases', key))
  return remove(key)
end

function steps.evict(max_bytes, used_before, spare_after, batch)
  local evicted = {}
  while #evicted < batch do
    local key, when = unpack(redis.call('ZRANGE', evictable, 0, 0, 'WITHSCORES'))
    if not key then
      break
    end
    local over = tonumber(redis.call('HGET', counters, 'bytes') or 0) > max_bytes
    local spared = redis.call('ZCARD', evictable) == 1 or spare_after ~= cjson.null and tonumber(when) > spare_after
    if tonumber(when) >= used_before and (spared or not over) then
      break
    end
    steps.delete(key)
    table.insert(evicted, key)
  end
  return evicted
end

function steps.pin(id, keys)
  if ARGV[4] then
    redis.call('HSET', prefix .. ':pins', id, ARGV[4])
  else
    redis.call('HDEL', prefix .. ':pins', id)
  end
  for _, key in ipairs(redis.call('SMEMBERS', name('held', id))) do
    redis.call('SREM', name('holders', key), id)
    update_evictable(key)
  end
  redis.call('UNLINK', name('held', id))
  for _, key in ipairs(keys) do
    redis.call('SADD', name('held', id), key)
    redis.call('SADD', name('holders', key), id)
    update_evictable(key)
  end
end

function steps.range(index, sort, descending, skip, count)
  local order = index == 'index' and sort == 'used' and used or name(index, sort)
  local keys = redis.call(descending and 'ZREVRANGE' or 'ZRANGE', order, skip, skip + count - 1)
  if sort == 'name' or sort == 'target' then
    for position, member in ipairs(keys) do
      keys[position] = string.sub(member, -KEY_LENGTH)
    end
  end
  return { redis.call('ZCARD', order), keys, redis.call('ZCARD', name(index, 'folded')) }
end

-- Scan `count` entries of a sort order from position `skip`. Return the number of matches, the keys of the matches
-- that are numbered from `first` up to but not including `stop`, and the number of eager operations that were left out.
function steps.search(sort, descending, skip, count, wanted, first, stop)
  local keys, matches, within, folded = steps.range('index', sort, descending, skip, count)[2], 0, {}, 0
  if #keys > 0 then
    local unpinned = wanted.only_pinned and redis.call('ZMSCORE', evictable, unpack(keys)) or {}
    local target = wanted.target ~= '' and wanted.target .. ' '
    for position, label in ipairs(redis.call('HMGET', name('index', 'labels'), unpack(keys))) do
      local key, space = keys[position], label and string.find(label, ' ', 1, true)
      if space and not unpinned[position] and (not target or string.sub(label, 1, space) == target)
        and (string.find(label, wanted.name, space + 1, true)
          or wanted.by_key and string.find(key, wanted.search, 1, true) == 1) then
        if wanted.folds and string.sub(label, space + 1) == EAGER then
          folded = folded + 1
        else
          if first <= matches and matches < stop then
            table.insert(within, key)
          end
          matches = matches + 1
        end
      end
    end
  end
  return { matches, within, folded }
end

function steps.describe(keys)
  local rows = {}
  for position, key in ipairs(keys) do
    local record, hits = unpack(redis.call('HMGET', name('entry', key), 'record', 'hits'))
    local size, when = redis.call('HGET', prefix .. ':sizes', key), redis.call('ZSCORE', used, key)
    rows[position] = { record, size, hits, when, redis.call('EXISTS', name('holders', key)) }
  end
  return rows
end

-- Remove from an index the entries that are gone. Return the bytes that the index's total lacks, and the keys that it
-- lacks.
function steps.audit(index)
  local sorted, folded = name(index, 'size'), name(index, 'folded')
  local behind = (redis.call('HGET', counters, 'bytes') or 0) - (redis.call('GET', name(index, 'bytes')) or 0)
  local indexed = redis.call('HLEN', name(index, 'labels')) + redis.call('ZCARD', folded)
  if behind == 0 and redis.call('ZCARD', used) == indexed then
    return { 0, {} }
  end
  for _, keys in ipairs({ sorted, folded }) do
    for _, key in ipairs(redis.call('ZDIFF', 2, keys, used)) do
      remove_from_index(index, key)
    end
  end
  return { behind, redis.call('ZDIFF', 3, used, sorted, folded) }
end

function steps.index(index, labels_by_key)
  for key, label in pairs(labels_by_key) do
    local _, size, hits, when = unpack(steps.describe({ key })[1])
    if size then
      remove_from_index(index, key)
      add_to_index(index, key, label, { size = size, hits = hits, used = when })
    end
  end
end

return steps[step](unpack(arguments))
