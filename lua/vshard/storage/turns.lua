-- Map-reduce calls and transfers take turns on a storage. A map-reduce reference also needs
-- every bucket here to be writable, or the function would meet rows that another one owns.
-- While both kinds wait, each goes as many times in a row as its quota says.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local state = require('vshard.storage.state')

---@class vshard.Side
---@field holding integer
---@field waiting integer
---@field streak integer Turns since the other side's last.

---@class vshard.Reference
---@field expires_at number
---@field foreign_moves? integer `buckets.foreign_moves` when it was granted.

---@class vshard.Session
---@field references table<any, vshard.Reference>
---@field is_closed? boolean

local private = require('vshard.reload').keep('storage.turns', {
    ---@type vshard.Side
    refs = { holding = 0, waiting = 0, streak = 0 },
    ---@type vshard.Side
    moves = { holding = 0, waiting = 0, streak = 0 },
    ---@type table<integer, vshard.Session>
    sessions = {},
    changed = host.cond(),
    swept_at = 0,
    is_settled = false,
    settled_version = -1,
})
local refs, moves = private.refs, private.moves

-- References that their routers have forgotten are looked for this often.
local SWEEP_PAUSE = 0.05

local turns = {}

---@param side vshard.Side
local function leave(side)
    side.holding = side.holding - 1
    if side.holding == 0 then
        private.changed:broadcast()
    end
end

---@param session vshard.Session
---@param before number
local function expire(session, before)
    for id, reference in pairs(session.references) do
        if reference.expires_at < before then
            session.references[id] = nil
            leave(refs)
        end
    end
end

local function sweep()
    if host.clock() >= private.swept_at + SWEEP_PAUSE then
        private.swept_at = host.clock()
        for _, session in pairs(private.sessions) do
            expire(session, host.clock())
        end
    end
end

---@return boolean
local function is_settled()
    if private.settled_version ~= buckets.version then
        private.settled_version = buckets.version
        private.is_settled = not buckets.has_pending_changes()
            and not buckets.find_status(function(traits)
                return not traits.is_writable
            end)
    end
    return private.is_settled
end

---@param side vshard.Side
---@param other vshard.Side
---@return boolean
local function may_enter(side, other)
    local options = state.config.options
    local quota, other_quota = options.sched_ref_quota, options.sched_move_quota
    if side == moves then
        quota, other_quota = other_quota, quota
    end
    local must_yield = other.waiting > 0 and side.streak >= quota and other_quota > 0
    return other.holding == 0 and not must_yield and (side == moves or is_settled())
end

---@param side vshard.Side
---@param other vshard.Side
---@param deadline number
---@return boolean
local function enter(side, other, deadline)
    sweep()
    if not may_enter(side, other) then
        side.waiting = side.waiting + 1
        local ok = pcall(function()
            while not may_enter(side, other) and host.clock() < deadline do
                private.changed:wait(math.min(deadline - host.clock(), SWEEP_PAUSE))
                sweep()
            end
        end)
        side.waiting = side.waiting - 1
        if not ok or not may_enter(side, other) then
            private.changed:broadcast()
            return false
        end
    end
    side.holding, side.streak, other.streak = side.holding + 1, side.streak + 1, 0
    return true
end

---Raises an error if the turn does not come in time.
---@param deadline number
function turns.begin_move(deadline)
    if not enter(moves, refs, deadline) then
        error(errors.new('STORAGE_IS_REFERENCED'), 0)
    end
end

function turns.end_move()
    leave(moves)
end

---@param id any
---@return vshard.Reference?, vshard.Session?
local function find(id)
    local session = private.sessions[box.session.id()]
    return session and session.references[id], session
end

---Takes a reference for the running session. Returns false if the turn does not come in time.
---@param id any Unique in that session.
---@param timeout number How long the reference lasts unless it is used.
---@param may_wait boolean
---@return boolean
function turns.add_reference(id, timeout, may_wait)
    local deadline = host.clock() + math.min(timeout, host.FOREVER)
    local session = private.sessions[box.session.id()] or { references = {} }
    private.sessions[box.session.id()] = session
    local reference = { expires_at = deadline }
    if id == nil or id ~= id then
        error(errors.new('STORAGE_REF_ADD', 'it has no id'), 0)
    elseif not enter(refs, moves, may_wait and deadline or 0) then
        return false
    elseif session.is_closed or session.references[id] then
        leave(refs)
        local reason = session.is_closed and 'the connection has ended' or 'that id is taken'
        error(errors.new('STORAGE_REF_ADD', reason), 0)
    end
    session.references[id], reference.foreign_moves = reference, buckets.foreign_moves
    return true
end

---@param id any
function turns.check_reference(id)
    if not find(id) then
        error(errors.new('STORAGE_REF_USE', 'this connection has none with that id'), 0)
    end
end

---@param id any
function turns.drop_reference(id)
    local reference, session = find(id)
    if not reference or not session then
        error(errors.new('STORAGE_REF_DEL', 'this connection has none with that id'), 0)
    end
    session.references[id] = nil
    leave(refs)
end

---Runs `job`, which must raise no error, under a reference. That uses the reference up: from
---now on neither its timeout, nor its router, nor a lost connection ends it.
---@param id any
---@param job function
---@param ... any
---@return any, any
function turns.use_reference(id, job, ...)
    turns.check_reference(id)
    local references = private.sessions[box.session.id()].references
    local granted_at, first, second = references[id].foreign_moves, nil, nil
    references[id] = nil
    -- Another master's transfers take no turn here: they arrive by replication, at any moment.
    local may_run = buckets.foreign_moves == granted_at
    if may_run then
        first, second = job(...)
    end
    leave(refs)
    if buckets.foreign_moves ~= granted_at then
        local moment = may_run and 'while the function ran' or 'before the function could run'
        error(errors.new('STORAGE_REF_USE', 'another master moved buckets ' .. moment), 0)
    end
    return first, second
end

state.listen({ 'buckets', 'config' }, 'turns', function()
    private.changed:broadcast()
end)

state.listen({ 'disconnect' }, 'turns', function()
    local session = private.sessions[box.session.id()]
    if session then
        private.sessions[box.session.id()], session.is_closed = nil, true
        expire(session, math.huge)
    end
end)

return turns
