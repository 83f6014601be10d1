-- What a source says to the destination's master at each step of a transfer, in our protocol and
-- in upstream's. Every message takes the one connection, which ties the transfer to an instance.

local call = require('vshard.cluster.call')
local errors = require('vshard.error')
local host = require('vshard.host')
local msgpack = require('msgpack')
local native = require('vshard.native')
local peers = require('vshard.storage.peers')
local state = require('vshard.storage.state')

-- Chunks that may be on their way at once.
local WINDOW = 4
-- An upstream master tells nothing of its replicas' progress, so they get time by the volume.
local SYNC_TIME, SYNC_BYTES_PER_SECOND = 3, 2e6

---@class vshard.Receiver
---@field link vshard.Link
---@field transfer vshard.Transfer
---@field reserve fun(self, spaces: string[])
---@field open fun(self, generations: integer[])
---@field store fun(self, chunk: vshard.Chunk)
---@field flush fun(self) Waits until every chunk so far is stored.
---@field seal fun(self)
---@field activate fun(self)
---@field abort fun(self)

---@param transfer vshard.Transfer
---@param extra? number
---@return number deadline For one message.
local function answer_by(transfer, extra)
    return math.min(transfer.deadline, host.clock() + transfer.chunk_timeout + (extra or 0))
end

local private = require('vshard.reload').keep('storage.receivers', { last_key = 0 })

---@class vshard.OurReceiver: vshard.Receiver
---@field key integer
---@field in_flight vshard.Future[]
---@field row_count integer
---@field checksum integer
local Ours = {}
Ours.__index = Ours

---@param spaces string[]
function Ours:reserve(spaces)
    local transfer = self.transfer
    private.last_key = private.last_key + 1
    self.key, self.in_flight, self.row_count, self.checksum = private.last_key, {}, 0, 0
    peers.ask(self.link, answer_by(transfer, transfer.turn_timeout), 'transfer_reserve', self.key, {
        from = state.replicaset.id,
        buckets = transfer.buckets,
        spaces = spaces,
        turn_timeout = transfer.turn_timeout,
        patience = transfer.turn_timeout + 2 * transfer.drain_timeout,
    })
end

---@param generations integer[]
function Ours:open(generations)
    peers.ask(self.link, answer_by(self.transfer), 'transfer_open', self.key, generations)
end

---@param most? integer Chunks that may stay on their way.
function Ours:flush(most)
    while #self.in_flight > (most or 0) do
        peers.finish(table.remove(self.in_flight, 1), answer_by(self.transfer))
    end
end

---@param chunk vshard.Chunk
function Ours:store(chunk)
    local bytes = chunk.bytes
    self:flush(chunk.must_follow and 0 or WINDOW - 1)
    self.row_count, self.checksum =
        native.rows.tally(chunk.count, bytes, self.row_count, self.checksum)
    local future =
        peers.start(self.link, 'transfer_rows', self.key, chunk.bucket, chunk.space, bytes)
    table.insert(self.in_flight, future)
    -- The chunk leaves now, and the destination works on it while the next one is read.
    host.sleep(0)
end

function Ours:seal()
    local timeout = math.min(self.transfer.sync_timeout, self.transfer.deadline - host.clock())
    local deadline = answer_by(self.transfer, timeout)
    peers.ask(
        self.link,
        deadline,
        'transfer_seal',
        self.key,
        self.row_count,
        self.checksum,
        timeout
    )
end

function Ours:activate()
    peers.ask(self.link, answer_by(self.transfer), 'transfer_activate', self.key)
end

function Ours:abort()
    for _, future in ipairs(self.in_flight) do
        future.link:abandon(future, true)
    end
    peers.start(self.link, 'transfer_abort', self.key):discard()
end

---@class vshard.UpstreamReceiver: vshard.Receiver
---@field spaces string[]
---@field generations table<integer, integer>
local Upstream = {}
Upstream.__index = Upstream

---@param id integer
---@param data string An encoded array of spaces with their rows.
---@param is_last? boolean
function Upstream:send(id, data, is_last)
    local opts = { generation = self.generations[id], is_last = is_last }
    opts.timeout = self.transfer.turn_timeout
    local from = msgpack.encode(state.replicaset.id)
    local args = table.concat({ '\x94', msgpack.encode(id), from, data, msgpack.encode(opts) })
    local future = call.start(self.link, 'vshard.storage.bucket_recv', args)
    peers.finish(future, answer_by(self.transfer, opts.timeout))
end

---@param timeout number
function Upstream:await_replicas(timeout)
    timeout = math.min(timeout, self.transfer.sync_timeout, self.transfer.deadline - host.clock())
    if not peers.sync(self.link, timeout) then
        local text = 'a replica of instance %s is not keeping up with it'
        error(errors.new('TRANSFER_FAILED', text:format(self.link.instance.label)), 0)
    end
end

---@param spaces string[]
function Upstream:reserve(spaces)
    self.spaces = spaces
    for _, id in ipairs(self.transfer.buckets) do
        if peers.ask(self.link, answer_by(self.transfer), 'recovery_bucket_stat', id) then
            error(errors.new('BUCKET_ALREADY_EXISTS', id), 0)
        end
    end
    self:await_replicas(SYNC_TIME)
end

---@param generations integer[]
function Upstream:open(generations)
    local data = {}
    for i, name in ipairs(self.spaces) do
        data[i] = { name, {} }
    end
    self.generations = {}
    for position, id in ipairs(self.transfer.buckets) do
        self.generations[id] = generations[position]
        self:send(id, msgpack.encode(data))
    end
end

---@param chunk vshard.Chunk
function Upstream:store(chunk)
    local header = string.char(0xdc, math.floor(chunk.count / 256), chunk.count % 256)
    local data = { '\x91\x92', msgpack.encode(chunk.space), header, chunk.bytes }
    self:send(chunk.bucket, table.concat(data))
end

function Upstream:flush() end

function Upstream:seal()
    self:await_replicas(SYNC_TIME + self.transfer.bytes / SYNC_BYTES_PER_SECOND)
    for id, generation in pairs(self.generations) do
        local stat = peers.ask(self.link, answer_by(self.transfer), 'recovery_bucket_stat', id)
        if not stat or stat.status ~= 'receiving' or stat.generation ~= generation then
            error(errors.new('WRONG_BUCKET', id, 'the destination is no longer receiving it'), 0)
        end
    end
end

function Upstream:activate()
    for id in pairs(self.generations) do
        self:send(id, '\x90', true)
    end
end

---Its recovery finds out by itself.
function Upstream:abort() end

---@param link vshard.Link
---@param transfer vshard.Transfer
---@return vshard.Receiver
return function(link, transfer)
    return setmetatable(
        { link = link, transfer = transfer },
        link.kind == 'ours' and Ours or Upstream
    )
end
