-- Adds to the config that Tarantool 3 derives from its cluster config what that leaves out: the
-- options of the role `roles.vshard`, the anonymous replicas, and how masters are chosen.
--
-- Tarantool calls `cfg` before it applies any role, and until then `config:get` answers from the
-- previous cluster config, or not at all. So the one that is being applied is read here.

local host = require('vshard.host')
local native = require('vshard.native')

local ROLE = 'roles.vshard'

local declarative = {}

---The cluster config that Tarantool has read last. Nil in a process that has none.
---@return any
function declarative.cluster_config()
    -- Before Tarantool 3, a module of this name is the application's own.
    local config = host.is_tarantool and package.loaded.config
    return type(config) == 'table' and rawget(config, '_configdata') or nil
end

---Raises one message that lists every problem.
---@param options any
function declarative.check_role(options)
    local problems = native.check_role(options, host.lower)
    if problems then
        error(problems, 0)
    end
end

---@param data any
---@return table
local function role_options(data)
    for _, role in ipairs(host.lower(data:get('roles')) or {}) do
        if role == ROLE then
            local options = host.lower((host.lower(data:get('roles_cfg')) or {})[ROLE])
            declarative.check_role(options)
            return options or {}
        end
    end
    return {}
end

---Any config but the one that Tarantool derives is returned as it is: an application may run
---routers of its own, for other clusters.
---@param cfg any
---@return any
function declarative.complete(cfg)
    local data = declarative.cluster_config()
    if not data or data:get('sharding.roles') == nil then
        return cfg
    end
    local is_derived, completed = pcall(data.sharding, data)
    ---@diagnostic disable-next-line: undefined-field
    if not is_derived or not table.equals(completed, cfg) then
        return cfg
    end
    for _, replicaset in pairs(completed.sharding) do
        for name, instance in pairs(replicaset.replicas) do
            local scope = { instance = name, use_default = true }
            instance.replication_anon = data:get('replication.anon', scope) == true or nil
            replicaset.failover_mode = data:get('replication.failover', scope)
        end
    end
    for name, value in pairs(role_options(data)) do
        if not host.is_null(value) then
            completed[name] = value
        end
    end
    return completed
end

return declarative
