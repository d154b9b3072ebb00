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

local KEY_LENGTH = 64

local function twins_of(key)
  return cjson.decode(redis.call('HGET', name('entry', key), 'twins_v1') or '[]')
end

-- The columns serve redis_search.py. Each entry has a row, whose number is its score in `rows`, and a removed entry's
-- row goes to the list `free`. The columns of keys, targets, sizes, hits and last uses are strings of fixed-width cells.
-- A row's names vary in length, so that column is split into pages that are quick to rewrite. The bytes 254 and 255
-- never occur in UTF-8, and the zero makes a name sort before the longer names that begin with it.
local rows = name('columns', 'rows')
local PAGE_ROWS, TARGET_LENGTH, NAME_END, ROW_END = 512, 16, '\0\254', '\255'

local function padded(text, length)
  return string.sub(text, 1, length) .. string.rep('\0', length - #text)
end

local function set_cell(column, row, bytes)
  redis.call('SETRANGE', name('columns', column), row * #bytes, bytes)
end

local function set_number(column, row, number)
  set_cell(column, row, struct.pack('<d', tonumber(number) or 0))
end

local function set_key(row, key)
  set_cell('key', row, ROW_END .. padded(key, KEY_LENGTH))
end

local function set_names(row, names)
  local page = name('columns', 'names:' .. math.floor(row / PAGE_ROWS))
  local text, before = redis.call('GET', page) or '', 0
  for _ = 1, row % PAGE_ROWS do
    before = string.find(text, ROW_END, before + 1, true)
  end
  local after = string.find(text, ROW_END, before + 1, true) or #text
  redis.call('SET', page, string.sub(text, 1, before) .. names .. ROW_END .. string.sub(text, after + 1))
end

local function all_names(key, module)
  local names = module .. NAME_END
  for _, twin in ipairs(twins_of(key)) do
    names = names .. twin[2] .. NAME_END
  end
  return names
end

local function add_row(key, label, scores)
  local row = tonumber(redis.call('LPOP', name('columns', 'free')) or redis.call('ZCARD', rows))
  redis.call('ZADD', rows, row, key)
  set_key(row, key)
  set_cell('target', row, padded(label[2], TARGET_LENGTH))
  for _, column in ipairs({ 'size', 'hits', 'used' }) do
    set_number(column, row, scores[column])
  end
  set_names(row, all_names(key, label[1]))
end

local function remove_row(key)
  local row = tonumber(redis.call('ZSCORE', rows, key))
  if redis.call('ZREM', rows, key) == 1 then
    redis.call('RPUSH', name('columns', 'free'), row)
    set_key(row, '')
    set_names(row, '')
  end
end

-- There are three indexes, of which the columns are one. The other two have a sorted set for each sort order. The sets
-- for name and target sort by their members' text, which ends in the key. `labels` keeps the text "target name" of each
-- key, for finding those members again. 'index' has every entry, and is sorted by last use through `used`. 'unfolded'
-- leaves out the eager operations, and only keeps their keys in its set `folded`.
local INDEXES = { 'index', 'unfolded', 'columns' }

local function index_members(index, key, label)
  local target, module = string.match(label, '^(%S*) (.*)')
  local by_name, by_use = module .. '\0' .. key, index == 'unfolded' and key or nil
  return { name = by_name, target = target .. '\0' .. by_name, size = key, hits = key, used = by_use }
end

local function add_to_index(index, key, label, scores)
  if index == 'columns' then
    return add_row(key, label, scores)
  elseif index == 'unfolded' and label[1] == EAGER then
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
  if index == 'columns' then
    return remove_row(key)
  end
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

-- Return the key in an alias's value, where a signature may follow it.
local function key_of(alias)
  return alias and string.match(alias, '^%S*')
end

-- Remove an alias, unless it has since been pointed at another key.
local function remove_alias(digest, key)
  if key_of(redis.call('GET', name('alias', digest))) == key then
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

-- Add a twin, which is a name and its case-folded form, to an entry's list. The list keeps its latest `most`.
local function add_twin(key, twin, most)
  local twins = {}
  for _, other in ipairs(twins_of(key)) do
    if other[1] ~= twin[1] then
      table.insert(twins, other)
    end
  end
  table.insert(twins, twin)
  redis.call('HSET', name('entry', key), 'twins_v1', cjson.encode({ unpack(twins, math.max(#twins - most + 1, 1)) }))
  local row, label = redis.call('ZSCORE', rows, key), redis.call('HGET', name('index', 'labels'), key)
  if row and label then
    set_names(tonumber(row), all_names(key, string.match(label, ' (.*)')))
  end
end

local steps = {}

function steps.write(changes)
  record_activity(changes)
  for position, entry in ipairs(changes.entries) do
    local key, staged, size, label = unpack(entry)
    if redis.call('EXISTS', staged) == 1 then
      local twins = redis.call('HGET', name('entry', key), 'twins_v1')
      remove(key)
      redis.call('RENAME', staged, name('chunks', key))
      redis.call('PERSIST', name('chunks', key))
      redis.call('HSET', name('entry', key), 'record', ARGV[3 + position], 'hits', 0)
      if twins then
        redis.call('HSET', name('entry', key), 'twins_v1', twins)
      end
      redis.call('HSET', prefix .. ':sizes', key, size)
      redis.call('ZADD', used, changes.now, key)
      add_bytes(size)
      for _, index in ipairs(INDEXES) do
        add_to_index(index, key, label, { size = size, used = changes.now })
      end
      update_evictable(key)
    end
  end
  for digest, alias in pairs(changes.aliases) do
    local key = key_of(alias)
    if key_of(redis.call('SET', name('alias', digest), alias, 'EX', changes.alias_seconds, 'GET')) ~= key then
      if redis.call('LPUSH', name('aliases', key), digest) > changes.aliases_per_key then
        remove_alias(redis.call('RPOP', name('aliases', key)), key)
      end
    end
    redis.call('EXPIRE', name('aliases', key), changes.alias_seconds)
  end
  for key, hits in pairs(changes.uses) do
    if redis.call('EXISTS', name('entry', key)) == 1 then
      local total = redis.call('HINCRBY', name('entry', key), 'hits', hits)
      redis.call('ZADD', name('index', 'hits'), 'XX', total, key)
      redis.call('ZADD', name('unfolded', 'hits'), 'XX', total, key)
      redis.call('ZADD', name('unfolded', 'used'), 'XX', changes.now, key)
      redis.call('ZADD', used, changes.now, key)
      update_evictable(key)
      local row = tonumber(redis.call('ZSCORE', rows, key))
      if row then
        set_number('hits', row, total)
        set_number('used', row, changes.now)
      end
    end
  end
  for _, twin in ipairs(changes.twins) do
    local key = table.remove(twin, 1)
    if redis.call('EXISTS', name('entry', key)) == 1 then
      add_twin(key, twin, changes.twins_per_key)
    end
  end
end

-- Write a small blob. The first command frees memory, so a full Redis allows the others.
function steps.force_blob(blob, milliseconds)
  redis.call('UNLINK', name('blob', blob))
  redis.call('RPUSH', name('blob', blob), ARGV[4])
  if milliseconds ~= cjson.null then
    redis.call('PEXPIRE', name('blob', blob), milliseconds)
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

-- Return the number of pages of names, the rows whose keys begin with `start`, and on request the pinned rows.
function steps.survey(start, wants_pinned)
  local keyed, pinned = {}, {}
  if start and string.find(start, '^%x+$') then
    local keys, position = redis.call('GET', name('columns', 'key')) or '', 0
    while position do
      position = string.find(keys, ROW_END .. start, position + 1, true)
      keyed[#keyed + 1] = position and (position - 1) / (KEY_LENGTH + 1)
    end
  end
  for _, id in ipairs(wants_pinned and redis.call('HKEYS', prefix .. ':pins') or {}) do
    for _, key in ipairs(redis.call('SMEMBERS', name('held', id))) do
      pinned[#pinned + 1] = tonumber(redis.call('ZSCORE', rows, key))
    end
  end
  local count = redis.call('ZCARD', rows) + redis.call('LLEN', name('columns', 'free'))
  return { math.ceil(count / PAGE_ROWS), keyed, pinned }
end

function steps.describe(keys)
  local described = {}
  for position, key in ipairs(keys) do
    local record, hits, twins = unpack(redis.call('HMGET', name('entry', key), 'record', 'hits', 'twins_v1'))
    local size, when = redis.call('HGET', prefix .. ':sizes', key), redis.call('ZSCORE', used, key)
    described[position] = { record, size, hits, when, redis.call('EXISTS', name('holders', key)), twins }
  end
  return described
end

-- Remove from an index the entries that are gone. Return the bytes that the index's total lacks, and the keys that it
-- lacks.
function steps.audit(index)
  local sorted, folded = index == 'columns' and rows or name(index, 'size'), name(index, 'folded')
  local behind = (redis.call('HGET', counters, 'bytes') or 0) - (redis.call('GET', name(index, 'bytes')) or 0)
  local indexed = redis.call('ZCARD', sorted) + redis.call('ZCARD', folded)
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
