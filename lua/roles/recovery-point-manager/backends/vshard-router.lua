-- Lets Tarantool's role `roles.recovery-point-manager` make recovery points of the whole cluster
-- through a router. Its one option, `router_name`, is the static router's by default.

local consts = require('vshard.consts')
local host = require('vshard.host')
local routers = require('vshard.router').internal.routers

---A point needs every master and every bucket, and these alerts say that one is out of reach.
local OBSTACLES = {
    INVALID_CFG = true,
    MISSING_MASTER = true,
    UNKNOWN_BUCKETS = true,
    UNREACHABLE_MASTER = true,
    UNREACHABLE_REPLICASET = true,
}

---@class vshard.RecoveryPointBackend
---@field router any
local Backend = {}
Backend.__index = Backend

---@param opts { label: string, timeout: number? }
---@return table<string, table[]>? points By replicaset.
---@return vshard.Error?
function Backend:create_point(opts)
    if type(opts) ~= 'table' or type(opts.label) ~= 'string' then
        error('Usage: backend:create_point({label = string[, timeout = seconds]})', 0)
    end
    return self.router:create_cluster_recovery_point(opts.label, { timeout = opts.timeout })
end

---Tarantool shows `alerts` among its own, and the rest in the manager's `info()`.
---@return table
function Backend:info()
    local known, alerts = self.router:info(), {}
    for _, alert in ipairs(known.alerts) do
        if OBSTACLES[alert[1]] then
            alerts[#alerts + 1] = { message = alert[1] .. ': ' .. alert[2] }
        end
    end
    return {
        alerts = alerts,
        backend_type = 'vshard-router',
        bucket = known.bucket,
        is_enabled = known.is_enabled,
        replicasets = known.replicasets,
    }
end

---@param cfg any
---@return string
local function router_name(cfg)
    cfg = host.lower(cfg) or {}
    local name = type(cfg) == 'table' and host.lower(cfg.router_name)
    if name ~= nil and type(name) ~= 'string' then
        error('the backend vshard-router takes a table, in which router_name is a string', 0)
    end
    return name or consts.STATIC_ROUTER_NAME
end

local module = { config = {} }

---@param cfg any
function module.config.validate(cfg)
    router_name(cfg)
    if not require('config'):is_router() then
        error("the backend vshard-router needs 'router' among this instance's sharding.roles", 0)
    end
end

---@param cfg? { router_name: string? }
---@return vshard.RecoveryPointBackend
function module.new(cfg)
    local name = router_name(cfg)
    if not routers[name] then
        error(('the backend vshard-router finds no router named %q'):format(name), 0)
    end
    return setmetatable({ router = routers[name] }, Backend)
end

return module
