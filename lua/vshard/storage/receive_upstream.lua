-- `vshard.storage.bucket_recv`: the destination's side of a transfer from upstream's storage.
-- That source gives its rows up after any answer that may be the last, and goes on with a new
-- master here as if nothing had happened. So each answer waits until every replica has the rows.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local msgpack = require('msgpack')
local peers = require('vshard.storage.peers')
local receive = require('vshard.storage.receive')
local replicas = require('vshard.storage.replicas')
local rows = require('vshard.storage.bucket.rows')
local state = require('vshard.storage.state')
local turns = require('vshard.storage.turns')

local DEFAULT_TIMEOUT = 60
local PROBE_TIMEOUT = 1

-- Recovery leaves a bucket alone for this long after a chunk, since the next is on its way.
local NEXT_CHUNK_TIME = 1

---@type table<integer, number> When each arriving bucket's last chunk was stored.
local heard_at = require('vshard.reload').keep('storage.receive_upstream', {})

local HEADER_SIZES = { [0xdc] = 3, [0xdd] = 5 }

---@param list any An array of rows, or a msgpack object of one.
---@return string chunk
local function chunk_of(list)
    local encoded = msgpack.encode(list)
    return encoded:sub((HEADER_SIZES[encoded:byte()] or 1) + 1)
end

---Where Tarantool hands over the arguments encoded, the rows stay so.
---@param raw any
---@return any id, any from, table data, any opts
local function read_arguments(raw)
    local cursor = raw:iterator()
    local count, data = cursor:decode_array_header(), {}
    local id, from = cursor:decode(), cursor:decode()
    for i = 1, cursor:decode_array_header() do
        cursor:decode_array_header()
        data[i] = { cursor:decode(), cursor:take() }
    end
    return id, from, data, count > 3 and cursor:decode() or nil
end

---@param id integer
---@param from string
---@param generation integer
---@param deadline number
local function admit(id, from, generation, deadline)
    local reign, source = state.reign, receive.check_admission(from, 1)
    -- Releases that are too old send no generation. Neither does a call made by hand.
    if generation == 0 then
        local _, err = pcall(peers.link, source, nil, host.clock() + PROBE_TIMEOUT)
        if errors.name_of(err) == 'PEER_TOO_OLD' then
            error(err, 0)
        end
    end
    replicas.await(deadline)
    turns.begin_move(deadline)
    local ok, err = pcall(buckets.change, reign, { id }, function()
        receive.check_admission(from, 1)
        buckets.admit(id, source.id, generation)
    end)
    turns.end_move()
    if not ok then
        error(err, 0)
    end
end

---@param id integer
---@param from string
---@param data [string, any][]
---@param opts { generation: integer?, is_last: boolean?, timeout: number? }
local function take(id, from, data, opts)
    local reign, generation = state.reign, host.lower(opts.generation) or 0
    local deadline = host.clock() + (host.lower(opts.timeout) or DEFAULT_TIMEOUT)
    local record, totals, is_last = buckets.get(id), receive.totals, host.lower(opts.is_last)
    if not record and not is_last then
        admit(id, from, generation, deadline)
    elseif not record or record.status ~= 'receiving' or record.generation ~= generation then
        error(errors.new('WRONG_BUCKET', id, 'this transfer of it is not under way here', from), 0)
    end
    for _, part in ipairs(data) do
        local space, chunk = part[1], chunk_of(part[2])
        rows.check({ space })
        state.check_authority(reign)
        if #chunk > 0 then
            local count = rows.insert(space, id, chunk)
            totals.rows, totals.bytes = totals.rows + count, totals.bytes + #chunk
        end
    end
    if #data > 0 or not is_last then
        replicas.await(deadline)
    end
    state.check_authority(reign)
    if is_last then
        buckets.turn_all(reign, { id }, 'active')
        totals.buckets = totals.buckets + 1
    end
end

local receive_upstream = {}

---@param id integer
---@return boolean
function receive_upstream.is_arriving(id)
    if heard_at[id] and host.clock() > heard_at[id] + NEXT_CHUNK_TIME then
        heard_at[id] = nil
    end
    return heard_at[id] ~= nil
end

---@param id integer
---@param from string
---@param data [string, any][] Names of spaces, each with rows.
---@param opts? table
---@return true
function receive_upstream.bucket_recv(id, from, data, opts)
    if msgpack.is_object and msgpack.is_object(id) then
        id, from, data, opts = read_arguments(id)
    end
    state.await_authority()
    receive.check_admission(from, 0)
    if type(id) ~= 'number' or type(data) ~= 'table' then
        error('Usage: vshard.storage.bucket_recv(bucket_id, from, data[, opts])', 0)
    end
    buckets.claim({ id })
    local ok, err = pcall(take, id, from, data, host.lower(opts) or {})
    local has_more = ok and buckets.status(id) == 'receiving'
    heard_at[id] = has_more and host.clock() or nil
    buckets.release({ id })
    if not ok then
        error(err, 0)
    end
    return true
end

return receive_upstream
