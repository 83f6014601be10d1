-- Carries out the routes that a rebalancer gave this master, one batch at a time. Routes are
-- dropped at a new config, and a transfer that is under way then runs to its end.

local Service = require('vshard.service')
local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local native = require('vshard.native')
local rows = require('vshard.storage.bucket.rows')
local send = require('vshard.storage.send')
local state = require('vshard.storage.state')

-- A bucket refuses writes while it waits for those under way, so the first wait is short, and
-- other buckets are tried before a longer one. The same goes for map-reduce calls.
local FIRST_PATIENCE, LONGEST_PATIENCE = 0.2, 60
local FIRST_BACKOFF, LONGEST_BACKOFF = 0.05, 10
-- After this many failures in a row a route is handed back, to be planned again.
local MOST_FAILURES = 5
-- A failure is still reported for this long after its route has gone.
local FAILURE_MEMORY = 15
-- How many buckets, beyond those that have failed, a batch is chosen from.
local CANDIDATES = 100

---@class vshard.Setback What has gone wrong lately with one destination.
---@field is_queued boolean The destination is only busy with other sources.
---@field failures integer
---@field retry_at number
---@field failed_at number
---@field text string

---@class vshard.Run
---@field buckets integer
---@field rows integer
---@field bytes integer
---@field started_at number
---@field last_at number

local private = require('vshard.reload').keep('storage.mover', {
    ---@type table<string, integer> Buckets still to send, by destination.
    routes = {},
    ---@type table<string, vshard.Setback>
    setbacks = {},
    ---@type table<integer, integer> How often each bucket has stopped a transfer.
    strikes = {},
    ---@type vshard.Run?
    run = nil,
    is_sending = false,
    is_enabled = true,
    turn_patience = FIRST_PATIENCE,
    -- The byte rate allows the next transfer from this time on.
    resume_at = 0,
    idle = host.cond(),
})

local mover = { idle = private.idle }

---@param first number
---@param doublings integer
---@param longest number
---@return number
local function doubled(first, doublings, longest)
    return math.min(first * 2 ^ math.min(doublings, 30), longest)
end

---Active buckets, those that promise the least trouble first.
---@return integer[]
local function candidates()
    local struck, ids, trouble = 0, {}, {}
    for _ in pairs(private.strikes) do
        struck = struck + 1
    end
    for _, id in ipairs(buckets.list('active', CANDIDATES + struck)) do
        if not buckets.is_busy(id) then
            table.insert(ids, id)
            trouble[id] = (private.strikes[id] or 0) * 2 + math.min(buckets.writes[id] or 0, 1)
        end
    end
    table.sort(ids, function(a, b)
        return trouble[a] < trouble[b] or trouble[a] == trouble[b] and a < b
    end)
    return ids
end

---@param most integer
---@return integer[]
local function choose_batch(most)
    local batch, total = {}, 0
    for _, id in ipairs(candidates()) do
        total = total + rows.size({ id }, math.max(native.BATCH_ROWS - total, 0))[1]
        if
            batch[1]
            and (private.strikes[id] or not state.config.native:fits_batch(#batch + 1, total))
        then
            break
        end
        table.insert(batch, id)
        if #batch == most or private.strikes[id] then
            break
        end
    end
    return batch
end

---@param destination string
---@param transfer vshard.Transfer
---@param started number
local function note_success(destination, transfer, started)
    local run = private.run --[[@as vshard.Run]]
    local rate = state.config.options.rebalancer_max_bytes_per_second
    run.buckets, run.last_at = run.buckets + #transfer.buckets, host.clock()
    run.rows, run.bytes = run.rows + transfer.rows, run.bytes + transfer.bytes
    private.setbacks[destination], private.turn_patience = nil, FIRST_PATIENCE
    private.resume_at = rate and started + transfer.bytes / rate or 0
    for _, id in ipairs(transfer.buckets) do
        private.strikes[id] = nil
    end
end

---@param destination string
---@param err any
---@param held? integer[]
local function note_failure(destination, err, held)
    local name = errors.name_of(err)
    local culprits = held
    if not held and name then
        culprits = { host.lower(err.bucket_id) }
    end
    for _, id in ipairs(culprits or {}) do
        private.strikes[id] = (private.strikes[id] or 0) + 1
    end
    if name == 'STORAGE_IS_REFERENCED' then
        private.turn_patience = doubled(private.turn_patience, 1, LONGEST_PATIENCE)
    end
    local failures = (private.setbacks[destination] or { failures = 0 }).failures + 1
    local is_crowded = name == 'TOO_MANY_RECEIVING' or name == 'STORAGE_IS_REFERENCED'
    local pause = doubled(FIRST_BACKOFF, is_crowded and 0 or failures - 1, LONGEST_BACKOFF)
    private.setbacks[destination] = {
        failures = failures,
        is_queued = name == 'TOO_MANY_RECEIVING',
        retry_at = host.clock() + pause,
        failed_at = host.clock(),
        text = ('replicaset %s cannot send to %s: %s'):format(
            state.replicaset.id,
            destination,
            errors.describe(err)
        ),
    }
    if failures >= MOST_FAILURES and not is_crowded then
        private.routes[destination] = nil
    end
end

---@param destination string
---@param left integer
local function send_some(destination, left)
    local routes, options, started = private.routes, state.config.options, host.clock()
    local batch = choose_batch(left)
    if routes ~= private.routes then
        return
    elseif not batch[1] then
        routes[destination] = nil
        return
    end
    local transfer = send.batch(batch, destination, {
        timeout = options.rebalancer_bucket_send_timeout,
        drain_timeout = doubled(FIRST_PATIENCE, private.strikes[batch[1]] or 0, LONGEST_PATIENCE),
        turn_timeout = private.turn_patience,
    })
    -- The buckets have left even if their activation is up to recovery.
    if not transfer.err or transfer.failed_at == 'activate' then
        routes[destination] = left > #batch and left - #batch or nil
    end
    if transfer.err then
        note_failure(destination, transfer.err, transfer.held)
    else
        note_success(destination, transfer, started)
    end
end

---The destination whose turn it is, and when it may be tried.
---@return string?, number
local function next_destination()
    local best, best_at = nil, math.huge
    for id, left in pairs(private.routes) do
        local at =
            math.max(private.setbacks[id] and private.setbacks[id].retry_at or 0, host.clock())
        if at < best_at or at == best_at and left > private.routes[best] then
            best, best_at = id, at
        end
    end
    return best, math.max(best_at, private.resume_at)
end

mover.service = Service.single('routes_applier', function(service)
    local destination, due_at = next_destination()
    if destination and due_at > host.clock() then
        return due_at - host.clock(), mover.blocker()
    elseif destination and not private.is_sending then
        service.activity, private.is_sending = 'applying routes', true
        local ok, err = pcall(send_some, destination, private.routes[destination])
        private.is_sending = false
        if not ok then
            note_failure(destination, err)
        end
    end
    if not next(private.routes) then
        service:stop()
        private.idle:broadcast()
    end
    return 0, mover.blocker()
end)

---@return boolean
function mover.is_busy()
    return private.is_sending or next(private.routes) ~= nil
end

---Why buckets are not leaving, if transfers have failed lately.
---@return string?
function mover.blocker()
    for id, setback in pairs(private.setbacks) do
        local is_current = private.routes[id] or host.clock() < setback.failed_at + FAILURE_MEMORY
        if is_current and not setback.is_queued then
            return setback.text
        end
    end
end

---The latest run: this master's work since routes last found it idle.
---@return table?
function mover.progress()
    local run, left = private.run, 0
    for _, count in pairs(private.routes) do
        left = left + count
    end
    if not run then
        return nil
    end
    return {
        left = left,
        buckets = run.buckets,
        rows = run.rows,
        bytes = run.bytes,
        age = host.clock() - run.started_at,
        idle = host.clock() - run.last_at,
        blocker = mover.blocker(),
    }
end

---@param routes table<string, integer> How many buckets to send to each replicaset.
---@return true
function mover.apply_routes(routes)
    if state.replicaset.options.lock then
        error(errors.new('REPLICASET_IS_LOCKED'), 0)
    end
    state.check_authority()
    if mover.is_busy() then
        error('This storage is still carrying out its last routes', 0)
    end
    local checked = {}
    for id, count in pairs(routes) do
        local destination = state.cluster:find(id) or error(errors.new('NO_SUCH_REPLICASET', id), 0)
        if type(count) ~= 'number' or count < 0 or count % 1 ~= 0 then
            error('Usage: rebalancer_apply_routes({[replicaset_id] = bucket_count})', 0)
        elseif count > 0 then
            checked[destination.id] = count
            log.info('sending to replicaset %s: %s buckets', destination.id, count)
        end
    end
    private.routes = checked
    private.run =
        { buckets = 0, rows = 0, bytes = 0, started_at = host.clock(), last_at = host.clock() }
    mover.service:start()
    mover.service:wakeup()
    return true
end

---@return true
function mover.drop_routes()
    private.routes = {}
    mover.service:wakeup()
    return true
end

---While any master is disabled, the rebalancer makes no new plan.
---@param is_enabled boolean
function mover.set_enabled(is_enabled)
    private.is_enabled = is_enabled
    if not is_enabled then
        mover.drop_routes()
    end
end

---@return boolean
function mover.is_enabled()
    return private.is_enabled
end

state.listen({ 'config', 'role' }, 'mover', function()
    mover.drop_routes()
    private.setbacks, private.strikes, private.resume_at = {}, {}, 0
end)

return mover
