-- The rules of tables.py, for Valkey and Redis. ARGV is an operation's name and then its arguments, in the order
-- in which redis.py writes them. An empty number means None. Times are in microseconds, on the server's clock.
--
--   record:ID            hash: version, summary, body, fence, "#LOG" (its length) and "POSITION:LOG" (an entry)
--   expiry:COLLECTION    sorted set of keys, by when they expire
--   sizes:COLLECTION     hash of each key's bytes. It outlives a record that the server has expired.
--   totals:COLLECTION    hash: bytes, max_records, max_bytes, evicts
--   leases:KIND          sorted set of the open records' IDs, by when their leases lapse
--   collections, fence   the collections' names, and the latest fencing number

local PREFIX = 'omnifleet:1:'
local NEVER = 2 ^ 53
local SWEPT_AT_ONCE = 1000
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1e6 + clock[2]

local taken = 0
local function text()
  taken = taken + 1
  return ARGV[taken]
end
local function number() return tonumber(text()) end
local function flag() return text() == '1' end
local function optional_text()
  local is_given, value = flag(), text()
  return is_given and value
end

local function place(collection, key)
  local id = #collection .. ':' .. collection .. key
  return {
    collection = collection,
    key = key,
    id = id,
    record = PREFIX .. 'record:' .. id,
    expiry = PREFIX .. 'expiry:' .. collection,
    sizes = PREFIX .. 'sizes:' .. collection,
    totals = PREFIX .. 'totals:' .. collection,
    leases = PREFIX .. 'leases:' .. string.match(collection, '^[^/]*'),
  }
end
local function next_place()
  local collection = text()
  return place(collection, text())
end

local function size_of(at) return tonumber(call('HGET', at.sizes, at.key)) or 0 end

local function is_open(at) return call('ZSCORE', at.leases, at.id) ~= false end

local function resize(at, growth)
  call('HINCRBY', at.sizes, at.key, growth)
  call('HINCRBY', at.totals, 'bytes', growth)
end

local function drop(at)
  local size = size_of(at)
  if size > 0 then resize(at, -size) end
  call('HDEL', at.sizes, at.key)
  call('ZREM', at.expiry, at.key)
  call('ZREM', at.leases, at.id)
  return call('UNLINK', at.record)
end

local function set_expiry(at, ttl)
  call('ZADD', at.expiry, ttl and now + ttl or NEVER, at.key)
  -- The server keeps a key through the millisecond that is named. It must not outlast its entry in `expiry`.
  if ttl then call('PEXPIREAT', at.record, math.floor((now + ttl) / 1000) - 1) end
end

-- It follows the clock, so that it still rises after the server has lost its data.
local function new_fence(at)
  local fence = math.max(now, (tonumber(call('GET', PREFIX .. 'fence')) or 0) + 1)
  call('SET', PREFIX .. 'fence', fence)
  call('HSET', at.record, 'fence', fence)
  return fence
end

local function make_room(at, size)
  local kept = 0
  while true do
    local totals = call('HMGET', at.totals, 'bytes', 'max_records', 'max_bytes', 'evicts')
    local others = call('HLEN', at.sizes) - call('HEXISTS', at.sizes, at.key)
    local others_size, max_bytes = (tonumber(totals[1]) or 0) - size_of(at), tonumber(totals[3])
    if others < tonumber(totals[2]) and others_size + size <= max_bytes then return true end
    local key, expires_at = unpack(call('ZRANGE', at.expiry, kept, kept, 'WITHSCORES'))
    local has_expired = key and tonumber(expires_at) <= now
    if not (has_expired or key and totals[4] == '1' and size <= max_bytes) then return false end
    local oldest = place(at.collection, key)
    if key ~= at.key and (has_expired or not is_open(oldest)) then drop(oldest) else kept = kept + 1 end
  end
end

local function put(at)
  local version, summary, body = text(), text(), text()
  local max_records, max_bytes, evicts, ttl, lease = text(), text(), text(), number(), number()
  local fields, size = { 'version', version, 'summary', summary, 'body', body }, #summary + #body
  for _ = 1, number() do
    local log, entry = text(), text()
    for _, each in ipairs({ '#' .. log, 1, '0:' .. log, entry }) do fields[#fields + 1] = each end
    size = size + #entry
  end
  call('SADD', PREFIX .. 'collections', at.collection)
  call('HSET', at.totals, 'max_records', max_records, 'max_bytes', max_bytes, 'evicts', evicts)
  if not make_room(at, size) then return false end
  drop(at)
  call('HSET', at.record, unpack(fields))
  resize(at, size)
  if lease then call('ZADD', at.leases, now + lease, at.id) end
  local fence = new_fence(at)
  set_expiry(at, ttl)
  return fence
end

local function write()
  local at, fence, lease, ttl = next_place(), number(), number(), number()
  local summary, body = optional_text(), optional_text()
  local is_void_if_repeated, has_gap, has_new_entries, growth, fields = flag(), false, false, 0, {}
  for _ = 1, number() do
    local log, offset, count = text(), number(), number()
    local length = tonumber(call('HGET', at.record, '#' .. log)) or 0
    for position = offset, offset + count - 1 do
      local entry = text()
      if position >= length then fields[position .. ':' .. log], growth = entry, growth + #entry end
    end
    has_gap, has_new_entries = has_gap or length < offset, has_new_entries or offset + count > length
    fields['#' .. log] = math.max(length, offset + count)
  end
  if tonumber(call('HGET', at.record, 'fence')) ~= fence then return 'lost' end
  if not is_open(at) then return 'ok' end
  if has_gap then return 'lost' end
  if is_void_if_repeated and not has_new_entries then summary, body = nil, nil end
  for name, value in pairs({ summary = summary, body = body }) do
    if value then fields[name], growth = value, growth + #value - call('HSTRLEN', at.record, name) end
  end
  if growth > 0 and not make_room(at, size_of(at) + growth) then return 'full' end
  for name, value in pairs(fields) do call('HSET', at.record, name, value) end
  if growth ~= 0 then resize(at, growth) end
  if lease then call('ZADD', at.leases, now + lease, at.id) else call('ZREM', at.leases, at.id) end
  if ttl then set_expiry(at, ttl) end
  return 'ok'
end

local function read(page_entries, page_bytes)
  local at, log, offset = next_place(), text(), number()
  if call('EXISTS', at.record) == 0 then return false end
  local length, entries, size = tonumber(call('HGET', at.record, '#' .. log)) or 0, {}, 0
  for position = offset, math.min(length, offset + page_entries) - 1 do
    entries[#entries + 1] = call('HGET', at.record, position .. ':' .. log)
    size = size + #entries[#entries]
    if size >= page_bytes then break end
  end
  return { entries, length, is_open(at) and 0 or 1 }
end

local function get(at, with_body)
  local found = call('HMGET', at.record, 'version', 'summary')
  return found[1] and { tonumber(found[1]), found[2], with_body and call('HGET', at.record, 'body') or '' }
end

local operations = {}

function operations.Put()
  local fences = {}
  while taken < #ARGV do fences[#fences + 1] = put(next_place()) end
  return fences
end

function operations.Get() return get(next_place(), flag()) end

function operations.Delete() return drop(next_place()) end

function operations.ListSummaries()
  local collection, found = text(), {}
  for _, key in ipairs(call('ZRANGE', PREFIX .. 'expiry:' .. collection, now, NEVER, 'BYSCORE')) do
    local record = get(place(collection, key), false)
    if record then found[#found + 1] = { key, record } end
  end
  return found
end

function operations.WriteBatch()
  local results = {}
  while taken < #ARGV do results[#results + 1] = write() end
  return results
end

function operations.ReadBatch()
  local page_entries, page_bytes, pages = number(), number(), {}
  while taken < #ARGV do pages[#pages + 1] = read(page_entries, page_bytes) end
  return pages
end

function operations.Claim()
  local at, lease, force = next_place(), number(), flag()
  local lapses_at = tonumber(call('ZSCORE', at.leases, at.id))
  if not lapses_at or (lapses_at > now and not force) or call('EXISTS', at.record) == 0 then return false end
  call('ZADD', at.leases, now + lease, at.id)
  return new_fence(at)
end

function operations.ListLapsed()
  local kind, limit, found = text(), number(), {}
  for _, id in ipairs(call('ZRANGE', PREFIX .. 'leases:' .. kind, 0, now, 'BYSCORE')) do
    if #found == limit then break end
    local length, rest = string.match(id, '^(%d+):(.*)$')
    local at = place(string.sub(rest, 1, length), string.sub(rest, length + 1))
    local record = get(at, false)
    if record then found[#found + 1] = { at.collection, at.key, record } end
  end
  return found
end

function operations.Swap()
  local at, version, summary, body = next_place(), number(), text(), text()
  local found = get(at, true) or { nil, '', '' }
  return found[1] == version and found[2] == summary and found[3] == body and put(at)
end

function operations.Sweep()
  local left = SWEPT_AT_ONCE
  for _, collection in ipairs(call('SMEMBERS', PREFIX .. 'collections')) do
    local at = place(collection, '')
    for _, key in ipairs(call('ZRANGE', at.expiry, 0, now, 'BYSCORE', 'LIMIT', 0, left)) do
      drop(place(collection, key))
      left = left - 1
    end
    if call('EXISTS', at.expiry) == 0 then
      call('UNLINK', at.totals)
      call('SREM', PREFIX .. 'collections', collection)
    end
  end
  return false
end

return operations[text()]()
