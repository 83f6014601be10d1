-- The source's side of a transfer. src/bucket/transfer.rs gives the steps, their reasons and the
-- way out of each; this file carries them out.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local peers = require('vshard.storage.peers')
local receiver_for = require('vshard.storage.receivers')
local refs = require('vshard.storage.call.refs')
local replicas = require('vshard.storage.replicas')
local rows = require('vshard.storage.bucket.rows')
local state = require('vshard.storage.state')
local turns = require('vshard.storage.turns')

-- A destination's master is looked for this long.
local CONNECT_TIME = 2

---@class vshard.SendOptions
---@field timeout? number Seconds for the whole transfer.
---@field drain_timeout number For the writes that are under way.
---@field turn_timeout number For map-reduce calls to make way.
---@field chunk_timeout? number For one answer of the destination.
---@field sync_timeout? number For one wait for replicas that are making progress.

---@class vshard.Transfer
---@field buckets integer[]
---@field destination vshard.Replicaset
---@field reign integer
---@field deadline number
---@field drain_timeout number
---@field turn_timeout number
---@field chunk_timeout number
---@field sync_timeout number
---@field rows integer Copied so far.
---@field bytes integer
---@field counts table<string, table<integer, integer>> Rows copied, by space and bucket.
---@field receiver vshard.Receiver
---@field has_turn? boolean
---@field is_locked? boolean
---@field held? integer[] The buckets whose writes did not end in time.
---@field failed_at? string
---@field err? vshard.Error

local send = require('vshard.reload').keep('storage.send', {
    totals = { buckets = 0, rows = 0, bytes = 0 },
    ---@type table<vshard.Transfer, true>
    under_way = {},
})

---@param transfer vshard.Transfer
---@param seconds number
---@return number deadline
local function within(transfer, seconds)
    return math.min(transfer.deadline, host.clock() + seconds)
end

---Raises an error unless the bucket is one that can be sent now.
---@param id integer
local function check_sendable(id)
    refs.check_writable(id)
    if buckets.status(id) == 'pinned' then
        error(errors.new('BUCKET_IS_PINNED', id), 0)
    end
end

---@type table<string, fun(transfer: vshard.Transfer)>
local steps = {}

function steps.check_replicas(transfer)
    replicas.await(within(transfer, transfer.sync_timeout))
end

function steps.take_turn(transfer)
    turns.begin_move(within(transfer, transfer.turn_timeout))
    transfer.has_turn = true
end

function steps.reserve(transfer)
    rows.check()
    local names = {}
    for i, space in ipairs(rows.spaces()) do
        names[i] = space.name
    end
    peers.with_master(transfer.destination, within(transfer, CONNECT_TIME), function(link)
        transfer.receiver = receiver_for(link, transfer)
        transfer.receiver:reserve(names)
    end)
end

function steps.lock(transfer)
    buckets.change(transfer.reign, transfer.buckets, function(id)
        check_sendable(id)
        buckets.turn(id, 'readonly')
    end)
    transfer.is_locked = true
end

function steps.drain(transfer)
    local held = refs.drain(transfer.buckets, within(transfer, transfer.drain_timeout))
    if held[1] then
        transfer.held = held
        error(errors.timeout(('a write is using bucket %d'):format(held[1])), 0)
    end
end

function steps.settle_replicas(transfer)
    local deadline = within(transfer, transfer.sync_timeout + transfer.drain_timeout)
    replicas.settle(transfer.buckets, transfer.drain_timeout, deadline)
end

function steps.mark_sending(transfer)
    buckets.turn_all(transfer.reign, transfer.buckets, 'sending', transfer.destination.id)
end

steps.await_replicas = steps.check_replicas

function steps.open(transfer)
    local generations = {}
    for position, id in ipairs(transfer.buckets) do
        generations[position] = buckets.get(id).generation
    end
    transfer.receiver:open(generations)
end

function steps.copy(transfer)
    local reader = rows.open(transfer.buckets)
    local ok, err = pcall(function()
        for chunk in reader.next, reader do
            state.check_authority(transfer.reign)
            transfer.receiver:store(chunk)
            local counts = transfer.counts[chunk.space] or {}
            transfer.counts[chunk.space] = counts
            counts[chunk.bucket] = (counts[chunk.bucket] or 0) + chunk.count
            transfer.rows, transfer.bytes =
                transfer.rows + chunk.count, transfer.bytes + #chunk.bytes
        end
    end)
    reader:close()
    if not ok then
        error(err, 0)
    end
    transfer.receiver:flush()
end

---Code that writes with no reference, or a change of the schema, may have added rows meanwhile.
function steps.seal(transfer)
    transfer.receiver:seal()
    for _, space in ipairs(rows.spaces()) do
        for _, id in ipairs(transfer.buckets) do
            if rows.count(space.name, id) > ((transfer.counts[space.name] or {})[id] or 0) then
                local text = 'bucket %d gained rows in space %s while it was copied'
                error(errors.new('TRANSFER_FAILED', text:format(id, space.name)), 0)
            end
        end
    end
end

function steps.mark_sent(transfer)
    buckets.turn_all(transfer.reign, transfer.buckets, 'sent')
end

function steps.activate(transfer)
    transfer.receiver:activate()
end

function steps.revert(transfer)
    if transfer.is_locked then
        buckets.turn_all(transfer.reign, transfer.buckets, 'active')
    end
end

function steps.abort(transfer)
    if transfer.receiver then
        transfer.receiver:abort()
    end
end

---@param transfer vshard.Transfer
---@param step string
---@return 'done'|'failed'|'deposed', vshard.Error?
local function take_step(transfer, step)
    if step ~= 'abort' and state.reign ~= transfer.reign then
        return 'deposed', state.not_master()
    end
    local ok, err = pcall(steps[step], transfer)
    if not ok then
        return 'failed', errors.make(err)
    end
    return 'done'
end

---@param transfer vshard.Transfer
local function carry_out(transfer)
    local machine = native.transfer(state.replicaset.id, transfer.destination.id)
    for step in machine.step, machine do
        local outcome, err = take_step(transfer, step)
        transfer.err = transfer.err or err
        machine:advance(outcome)
    end
    transfer.failed_at = machine:failed_at()
end

---Sends the buckets together. Raises an error if that cannot begin. Otherwise returns the
---transfer, whose `err` is set if it failed.
---@param ids integer[]
---@param destination_id string
---@param opts vshard.SendOptions
---@return vshard.Transfer
function send.batch(ids, destination_id, opts)
    local reign, destination = state.await_authority(), state.cluster:find(destination_id)
    for _, id in ipairs(ids) do
        check_sendable(id)
    end
    if state.replicaset.options.lock then
        error(errors.new('REPLICASET_IS_LOCKED'), 0)
    elseif not destination then
        error(errors.new('NO_SUCH_REPLICASET', destination_id), 0)
    elseif destination == state.replicaset then
        error(errors.new('MOVE_TO_SELF', ids[1], destination.id), 0)
    end
    ---@type vshard.Transfer
    local transfer = { ---@diagnostic disable-line: missing-fields
        buckets = ids,
        destination = destination,
        reign = reign,
        deadline = host.clock() + math.min(opts.timeout or host.FOREVER, host.FOREVER),
        drain_timeout = opts.drain_timeout,
        turn_timeout = opts.turn_timeout,
        chunk_timeout = opts.chunk_timeout or 10,
        sync_timeout = opts.sync_timeout or 60,
        rows = 0,
        bytes = 0,
        counts = {},
    }
    buckets.claim(ids)
    send.under_way[transfer] = true
    carry_out(transfer)
    send.under_way[transfer] = nil
    if transfer.has_turn then
        turns.end_move()
    end
    buckets.release(ids)
    if not transfer.err then
        local totals = send.totals
        totals.buckets = totals.buckets + #ids
        totals.rows, totals.bytes = totals.rows + transfer.rows, totals.bytes + transfer.bytes
    end
    return transfer
end

---Whether a transfer depends on a connection to the replicaset, however long it has lasted.
---@param replicaset vshard.Replicaset
---@return boolean
function send.needs(replicaset)
    for transfer in pairs(send.under_way) do
        if transfer.destination == replicaset then
            return true
        end
    end
    return false
end

return send
