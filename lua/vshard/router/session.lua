-- `vshard.router.session`: calls that see the session's own writes, on whichever instance serves
-- them. src/router/token.rs keeps what was written, and src/storage/reads/session.rs decides who
-- has it.

local Future = require('vshard.cluster.future')
local call = require('vshard.cluster.call')
local diagnosis = require('vshard.router.diagnosis')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local pursuit = require('vshard.router.pursuit')

local NO_POSITION = {}

---@class vshard.Session
---@field router vshard.Router
---@field written any The token.
local Session = require('vshard.reload').class('Session')

---A refusal as a storage would send it, after which another instance is tried.
---@param link vshard.Link
---@param reason string
---@return vshard.Outcome, table
local function behind(link, reason)
    return 'values', { nil, errors.new('REPLICA_IS_BEHIND', link.instance.id, reason) }
end

---The end of a write that the token does not cover. It must not look like one that did not run.
---@param cause any
---@return vshard.Outcome, table
local function unrecorded(cause)
    local err = errors.new('POSITION_UNKNOWN', errors.describe(cause))
    err.prev = cause
    return 'values', { false, err }
end

---@param written any
---@param link vshard.Link
---@param vclock any
---@return boolean is_sound
local function advance(written, link, vclock)
    return type(vclock) == 'table'
        and written:advance(link.instance.replicaset.id, host.wire.encode(vclock))
end

---@param written any
---@param link vshard.Link
---@param request vshard.Request
---@param timeout number
---@return vshard.Outcome, any
local function send_to_session(written, link, request, timeout)
    local is_write, patience = request.is_write == true, native.session_patience(timeout)
    local position = written:position(link.instance.replicaset.id) or NO_POSITION
    local args = { 'session_call', request.bucket, is_write, position, patience, request.func }
    args[#args + 1] = request.args
    local outcome, values = link:call(call.SERVICE, args, 0, false, timeout, request.has_receipt)
    if outcome ~= 'values' or type(values[1]) ~= 'table' or host.is_null(values[1]) then
        return outcome, values
    elseif is_write and not advance(written, link, values[2]) then
        return unrecorded(errors.make('its answer makes no sense'))
    end
    return outcome, values[1]
end

---The position of a storage that knows no sessions. Any storage runs this function for a router.
---@param link vshard.Link
---@param bucket integer
---@param deadline number
---@return table? vclock, vshard.Outcome, any value
local function ask_position(link, bucket, deadline)
    local timeout = math.max(deadline - host.clock(), 0)
    local outcome, value = link:call('box.info', nil, bucket, false, timeout)
    local info = outcome == 'result' and value
        or outcome == 'values' and value[1] == true and value[2]
    if not info then
        return nil, outcome, value
    end
    return type(info) == 'table' and info.vclock or NO_POSITION, outcome, value
end

---Such a storage cannot tell that a bucket which it shows as readable has left. But it takes a
---write only as master, and only to a bucket that it owns. So every call goes to it as a write,
---over the connection that has just shown its position.
---@param written any
---@param link vshard.Link
---@param request vshard.Request
---@param timeout number
---@return vshard.Outcome, any
local function send_to_upstream(written, link, request, timeout)
    local replicaset, deadline = link.instance.replicaset, host.clock() + timeout
    local bucket = request.bucket --[[@as integer]]
    if link.instance ~= replicaset.master then
        return behind(link, 'it is not master, and its release serves no sessions')
    elseif written:position(replicaset.id) then
        local vclock, outcome, value = ask_position(link, bucket, deadline)
        if not vclock then
            return outcome == 'lost' and 'unsent' or outcome, value
        elseif not written:is_covered(replicaset.id, host.wire.encode(vclock)) then
            return behind(link, 'it lacks writes of this session')
        end
    end
    timeout = math.max(deadline - host.clock(), 0)
    local outcome, value = link:call(request.func, request.args, bucket, true, timeout)
    local has_run = outcome == 'result' or (outcome == 'values' and not host.is_null(value[1]))
    if request.is_write and has_run then
        local vclock, ending, detail = ask_position(link, bucket, deadline)
        if not vclock and ending ~= 'values' then
            return unrecorded(Future.error_of(link, ending, detail))
        -- A bucket that has left since has taken the write with it.
        elseif not vclock and call.failure_of(detail[2]) ~= 'wrong_bucket' then
            return unrecorded(errors.make(detail[2]))
        elseif vclock and not (next(vclock) and advance(written, link, vclock)) then
            return unrecorded(errors.make('its answer makes no sense'))
        end
    end
    return outcome, value
end

---@param link vshard.Link
---@param request vshard.Request
---@param timeout number
---@return vshard.Outcome, any
local function send(link, request, timeout)
    local how = link.instance.view.is_ours and send_to_session or send_to_upstream
    return how(request.written, link, request, timeout)
end

---@param session any
---@param name string
local function check_self(session, name)
    if getmetatable(session) ~= Session then
        error(('Use session:%s(...) instead of session.%s(...)'):format(name, name), 3)
    end
end

---@param router vshard.Router
---@param written any
---@return vshard.Error?
local function misfit(router, written)
    local flaw = written:flaw(router.config:names_are_keys())
    return flaw and errors.new('INVALID_TOKEN', flaw)
end

for name, mode in pairs(pursuit.MODES) do
    ---@param self vshard.Session
    Session[name] = function(self, bucket, func, args, opts)
        check_self(self, name)
        if host.catch_up then
            host.catch_up()
        end
        local router, written = self.router, self.written
        router:check_enabled()
        local err = misfit(router, written)
        if err then
            return nil, err
        end
        local started = host.clock()
        local request = pursuit.request(router, mode, bucket, func, args, opts)
        if request.opts then
            error(
                'A session takes no options but timeout, request_timeout, retry '
                    .. 'and idempotency_key',
                2
            )
        end
        request.send, request.written, request.needs_reads = send, written, true
        local result
        result, err = pursuit.run(router, request, started)
        if errors.name_of(err) == 'REPLICA_IS_BEHIND' then
            return nil, diagnosis.explain(request, errors.timeout(errors.describe(err)), 'replica')
        elseif type(err) == 'nil' then
            return result
        end
        return result, err
    end
end

---What the session has written so far, for `vshard.router.session` on any router.
---@return string
function Session:token()
    check_self(self, 'token')
    return self.written:encode()
end

---@return table
function Session:__serialize()
    return { token = self:token() }
end

---@param router vshard.Router
---@param token? string
---@return vshard.Session?, vshard.Error?
return function(router, token)
    token = host.lower(token)
    if token ~= nil and type(token) ~= 'string' then
        error('Usage: vshard.router.session([token]), where the token is a string', 0)
    end
    local written, flaw = native.token(token)
    local err = flaw and errors.new('INVALID_TOKEN', flaw) or misfit(router, written)
    if err then
        return nil, err
    end
    return setmetatable({ router = router, written = written }, Session)
end
