-- Writes with `retry` or `idempotency_key`. Such a write is an ordinary routed call of the name
-- `ONCE`, whose arguments say what its receipt is called and how long that must last. A storage
-- that keeps no receipts has no function of that name, and so runs nothing.

local Link = require('vshard.cluster.link')
local call = require('vshard.cluster.call')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')

local ONCE = Link.ONCE

-- Beside a storage's refusals, these tell a caller that the last attempt has not run.
local NOT_RUN = { MISSING_MASTER = true, NO_ROUTE_TO_BUCKET = true, RETRY_REFUSED = true }

-- Each router has its own name for its receipts, and numbers them.
---@type table<vshard.Router, { prefix: string, count: integer }>
local series = setmetatable({}, { __mode = 'k' })

local once = { NAME = ONCE }

---The arguments of `ONCE` for one call.
---@param router vshard.Router
---@param request vshard.Request It gives the options and the deadline.
---@param func string
---@param args any
---@param place? integer That of a call in its batch.
---@return any[]
function once.wrap(router, request, func, args, place)
    local key, lifetime = request.once, router.config.options.idempotency_key_lifetime
    if key == true then
        local own = series[router] or { prefix = 'r' .. native.random_name(), count = 0 }
        series[router], own.count = own, own.count + 1
        key, lifetime = own.prefix .. own.count, 0
    else
        key = 'k' .. (place or '') .. ':' .. key
    end
    local time_left = math.min(request.deadline - host.clock(), native.RETRY_SECONDS)
    return { key, host.time() + time_left, lifetime, func, host.lower(args) }
end

---The error that the caller of such a write gets.
---@param err any That of the last attempt.
---@param may_have_run? boolean An earlier attempt has.
---@return any
function once.explain(err, may_have_run)
    local message = type(err) == 'table' and err.message
    if type(message) == 'string' and message:find("Procedure '" .. ONCE, 1, true) then
        err = errors.new('RETRY_REFUSED', 'the master runs a release that keeps no receipts')
    end
    local failure = call.failure_of(err)
    if
        may_have_run and (NOT_RUN[errors.name_of(err)] or failure ~= 'other' and failure ~= 'lost')
    then
        local unknown =
            errors.new('OUTCOME_UNKNOWN', 'an attempt was lost, and no later one has run')
        unknown.prev = err
        return unknown
    end
    return err
end

return once
