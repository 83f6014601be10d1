-- The destination's side of a transfer from one of our storages. An intake belongs to one
-- connection and one reign; src/bucket/receipt.rs says which message may follow which.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local native = require('vshard.native')
local replicas = require('vshard.storage.replicas')
local rows = require('vshard.storage.bucket.rows')
local state = require('vshard.storage.state')
local tasks = require('vshard.tasks')
local turns = require('vshard.storage.turns')

-- A source that is silent for this long, beyond the waits that it announced, has frozen.
local SILENCE = 30
-- A bucket that comes back waits this long for its old rows here to be deleted.
local COLLECTION_TIME = 1

---@class vshard.Intake
---@field buckets integer[]
---@field source string
---@field reign integer
---@field receipt any
---@field counts table<string, table<integer, integer>> Rows stored, by space and bucket.
---@field pace fun()
---@field patience number
---@field heard_at number
---@field working integer Messages that are being worked on.
---@field has_turn? boolean
---@field is_opened? boolean
---@field is_over? boolean
---@field changed vshard.Cond

local private = require('vshard.reload').keep('storage.receive', {
    ---@type table<integer, table<any, vshard.Intake>> By session, then by the source's id for it.
    sessions = {},
    -- Buckets that are admitted, but not recorded yet.
    reserved = 0,
    totals = { buckets = 0, rows = 0, bytes = 0 },
})

local receive = { totals = private.totals }

---Raises an error unless that many buckets may arrive now. Returns their source.
---@param from any
---@param count integer
---@return vshard.Replicaset
function receive.check_admission(from, count)
    local source = state.cluster:find(from) or error(errors.new('NO_SUCH_REPLICASET', from), 0)
    local arriving = private.reserved + buckets.count('receiving') + count
    if count == 0 then
        return source
    elseif state.replicaset.options.lock then
        error(errors.new('REPLICASET_IS_LOCKED'), 0)
    elseif arriving > state.config.options.rebalancer_max_receiving then
        error(errors.new('TOO_MANY_RECEIVING'), 0)
    end
    rows.check()
    return source
end

---@param ok? boolean
---@param reason? string
local function follow_receipt(ok, reason)
    if not ok then
        error(errors.new('TRANSFER_FAILED', reason), 0)
    end
end

---@param intake vshard.Intake
local function finish(intake)
    intake.is_over = true
    intake.changed:signal()
end

---Waits for the intake's end, however it comes, and clears up after it.
---@param intake vshard.Intake
---@param intakes table<any, vshard.Intake>
---@param key any
local function guard(intake, intakes, key)
    local function silence_left()
        return intake.heard_at + intake.patience - host.clock()
    end
    while intake.working > 0 or not intake.is_over and silence_left() > 0 do
        intake.changed:wait(intake.working > 0 and SILENCE or silence_left())
        host.check_cancelled()
    end
    intakes[key] = nil
    if intake.receipt:close() == 'discard' then
        log.warn('replicaset %s did not finish sending %s buckets', intake.source, #intake.buckets)
        -- If this fails, recovery reaches the same end.
        pcall(buckets.change, intake.reign, intake.buckets, function(id)
            if buckets.status(id) == 'receiving' then
                buckets.turn(id, 'garbage')
            end
        end)
    end
    private.reserved = private.reserved - (intake.is_opened and 0 or #intake.buckets)
    if intake.has_turn then
        turns.end_move()
    end
    buckets.release(intake.buckets)
end

---@param intake vshard.Intake
---@param intakes table<any, vshard.Intake>
---@param key any
local function start_guard(intake, intakes, key)
    tasks.spawn('vshard.intake', function()
        guard(intake, intakes, key)
    end, function()
        if intakes[key] == intake then
            start_guard(intake, intakes, key)
        end
    end)
end

---Works on one message. A failure ends the intake.
---@param key any
---@param job fun(intake: vshard.Intake)
---@return true
local function work_on(key, job)
    local intake = (private.sessions[box.session.id()] or {})[key]
    state.check_authority(intake and intake.reign)
    if not intake or intake.is_over then
        error(errors.new('TRANSFER_FAILED', 'the destination has given it up'), 0)
    end
    intake.working = intake.working + 1
    local ok, err = pcall(job, intake)
    intake.working, intake.heard_at = intake.working - 1, host.clock()
    if not ok or intake.is_over then
        finish(intake)
    end
    if not ok then
        error(err, 0)
    end
    return true
end

---@param ids integer[]
local function await_absence(ids)
    local deadline = host.clock() + COLLECTION_TIME
    for _, id in ipairs(ids) do
        while buckets.get(id) or buckets.is_busy(id) do
            local status = buckets.status(id)
            local is_owned = status and native.statuses[status].is_readable
            if is_owned or host.clock() >= deadline then
                error(errors.new('BUCKET_ALREADY_EXISTS', id), 0)
            end
            buckets.changed:wait(deadline - host.clock())
        end
    end
end

---@class vshard.Offer
---@field from string
---@field buckets integer[]
---@field spaces string[]
---@field turn_timeout number
---@field patience number The longest that the source may wait between two messages.

---Claims the buckets for the intake, or raises an error and holds nothing.
---@param intake vshard.Intake
---@param offer vshard.Offer
local function admit(intake, offer)
    state.await_authority()
    rows.check(offer.spaces)
    await_absence(intake.buckets)
    state.check_authority(intake.reign)
    intake.source = receive.check_admission(offer.from, #intake.buckets).id
    follow_receipt(not intake.is_over, 'the source has called it off')
    buckets.claim(intake.buckets)
    private.reserved = private.reserved + #intake.buckets
end

---Finds all that could stop the transfer before the source locks anything.
---@param key any
---@param offer vshard.Offer
---@return true
function receive.transfer_reserve(key, offer)
    local intakes = private.sessions[box.session.id()] or {}
    private.sessions[box.session.id()] = intakes
    follow_receipt(not intakes[key], 'it has begun already')
    -- It is listed before the first wait, so that an abort or a lost connection finds it.
    intakes[key] = {
        buckets = offer.buckets,
        source = offer.from,
        reign = state.reign,
        receipt = native.receipt(),
        counts = {},
        pace = replicas.pacer(),
        patience = SILENCE + math.min(offer.patience, host.FOREVER),
        heard_at = host.clock(),
        working = 0,
        changed = host.cond(),
    }
    local ok, err = pcall(admit, intakes[key], offer)
    if not ok then
        intakes[key] = nil
        error(err, 0)
    end
    start_guard(intakes[key], intakes, key)
    return work_on(key, function(intake)
        replicas.await(host.clock() + SILENCE)
        turns.begin_move(host.clock() + offer.turn_timeout)
        intake.has_turn = true
    end)
end

---@param key any
---@param generations integer[] In the order of the buckets.
---@return true
function receive.transfer_open(key, generations)
    return work_on(key, function(intake)
        follow_receipt(intake.receipt:open())
        intake.is_opened, private.reserved = true, private.reserved - #intake.buckets
        buckets.change(intake.reign, intake.buckets, function(id, position)
            buckets.admit(id, intake.source, generations[position])
        end)
    end)
end

---@param key any
---@param id integer
---@param space_name string
---@param chunk string
---@return true
function receive.transfer_rows(key, id, space_name, chunk)
    return work_on(key, function(intake)
        follow_receipt(intake.receipt:accept())
        local count = rows.insert(space_name, id, chunk)
        intake.receipt:stored(count, chunk)
        local counts = intake.counts[space_name] or {}
        intake.counts[space_name], counts[id] = counts, (counts[id] or 0) + count
        private.totals.rows = private.totals.rows + count
        private.totals.bytes = private.totals.bytes + #chunk
        intake.pace()
    end)
end

---Once this has answered, the source gives its rows up.
---@param key any
---@param row_count integer
---@param checksum integer
---@param timeout number
---@return true
function receive.transfer_seal(key, row_count, checksum, timeout)
    return work_on(key, function(intake)
        -- The index here may put a row in another bucket.
        for name, counts in pairs(intake.counts) do
            for id, count in pairs(counts) do
                local found = rows.count(name, id)
                local text = 'space %s took %d rows of bucket %d, but holds only %d'
                follow_receipt(found >= count, text:format(name, count, id, found))
            end
        end
        replicas.await(host.clock() + math.min(timeout, host.FOREVER))
        state.check_authority(intake.reign)
        follow_receipt(intake.receipt:seal(row_count, checksum))
    end)
end

---@param key any
---@return true
function receive.transfer_activate(key)
    return work_on(key, function(intake)
        follow_receipt(intake.receipt:activate())
        buckets.turn_all(intake.reign, intake.buckets, 'active')
        private.totals.buckets = private.totals.buckets + #intake.buckets
        intake.is_over = true
    end)
end

---@param key any
---@return true
function receive.transfer_abort(key)
    local intake = (private.sessions[box.session.id()] or {})[key]
    if intake then
        finish(intake)
    end
    return true
end

state.listen({ 'disconnect' }, 'receive', function()
    for _, intake in pairs(private.sessions[box.session.id()] or {}) do
        finish(intake)
    end
    private.sessions[box.session.id()] = nil
end)

state.listen({ 'role' }, 'receive', function()
    for _, intakes in pairs(private.sessions) do
        for _, intake in pairs(intakes) do
            if intake.reign ~= state.reign then
                finish(intake)
            end
        end
    end
end)

return receive
