-- Routed calls. The usual one, to a known bucket over an open link, makes its attempt here and
-- leaves no garbage. Anything else is left to pursuit.lua.

local call = require('vshard.cluster.call')
local consts = require('vshard.consts')
local diagnosis = require('vshard.router.diagnosis')
local errors = require('vshard.error')
local host = require('vshard.host')
local pursuit = require('vshard.router.pursuit')
local stats = require('vshard.cluster.stats')

local clock, time_call, plain_timeout = host.clock, stats.time_call, call.plain_timeout
local DEFAULT_TIMEOUT = consts.CALL_TIMEOUT_MIN

---@alias vshard.Caller
---| fun(router: vshard.Router, bucket: integer, func: string, args: any, opts: any): any, any

---@param mode vshard.Mode
---@param shortcut? 'write_link'|'read_link' The field of a replicaset that holds the link to use.
---@return vshard.Caller
local function caller(mode, shortcut)
    local is_write = mode.is_write
    return function(router, bucket, func, args, opts)
        local started = clock()
        local owner = router.fast_routes[bucket]
        local link, timeout = owner and owner[shortcut], plain_timeout(opts, DEFAULT_TIMEOUT)
        local is_well_formed = type(func) == 'string' and (args == nil or type(args) == 'table')
        if not (owner and link and timeout and is_well_formed) then
            local request = pursuit.request(router, mode, bucket, func, args, opts)
            return pursuit.run(router, request, started)
        end
        local outcome, value = link:call(func, args, bucket, is_write, timeout)
        if outcome == 'values' and value[1] == true and value[3] == nil then
            -- A result that holds tuples with their formats.
            outcome, value = 'result', value[2]
        end
        if outcome == 'result' then
            if time_call(owner.stats, started) > router.slow_after then
                diagnosis.log_slow(router, clock() - started, func, bucket, link)
            end
            return value
        end
        local first = { replicaset = owner, link = link, outcome = outcome, value = value }
        local request = pursuit.request(router, mode, bucket, func, args, opts, true)
        return pursuit.run(router, request, started, first)
    end
end

local SHORTCUTS = { callrw = 'write_link', callro = 'read_link' }

---@type table<string, function>
local calls = {}
for name, mode in pairs(pursuit.MODES) do
    calls[name] = caller(mode, SHORTCUTS[name])
end

---@param router vshard.Router
---@param bucket integer
---@param how? 'read'|'write'|{ mode: string?, prefer_replica: boolean?, balance: boolean? }
---@param func string
---@param args? table
---@param opts? vshard.CallOptions
---@return any, any
function calls.call(router, bucket, how, func, args, opts)
    local mode, prefers_replica, is_balanced = how, false, false
    if type(how) == 'table' then
        mode = how.mode
        prefers_replica, is_balanced = how.prefer_replica == true, how.balance == true
    end
    if mode == 'write' or host.is_null(mode) or mode == false then
        return calls.callrw(router, bucket, func, args, opts)
    elseif type(mode) ~= 'string' then
        error("Usage: call(bucket_id, mode, func, args, opts), where mode is 'read' or 'write'", 0)
    elseif mode ~= 'read' then
        return nil, errors.make("Unknown mode: expected 'read' or 'write'")
    end
    local read = is_balanced and calls.callbro or calls.callro
    if prefers_replica then
        read = is_balanced and calls.callbre or calls.callre
    end
    return read(router, bucket, func, args, opts)
end

return calls
