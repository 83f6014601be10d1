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
---@return vshard.ClusterConfig?
function declarative.cluster_config()
    return host.cluster_config and host.cluster_config()
end

---Raises one message that lists every problem.
---@param options any
function declarative.check_role(options)
    local problems = native.check_role(options, host.lower)
    if problems then
        error(problems, 0)
    end
end

---@param data vshard.ClusterConfig
---@return table
local function role_options(data)
    for _, role in ipairs(host.lower(data.get('roles')) or {}) do
        if role == ROLE then
            local options = host.lower((host.lower(data.get('roles_cfg')) or {})[ROLE])
            declarative.check_role(options)
            return options or {}
        end
    end
    return {}
end

---An instance's own value of an option under `replication`. Tarantool can tell that only from
---3.1 on, and before that gives the caller's value, whoever is asked about.
---@param scopes table[] The instance's, its replicaset's, its group's and the global one.
---@param option string
---@return any
local function replication_option(scopes, option)
    for _, scope in ipairs(scopes) do
        local value = host.lower((host.lower(scope.replication) or {})[option])
        if value ~= nil then
            return value
        end
    end
end

---@param sharding table As Tarantool derives it.
---@param whole table The cluster config.
local function add_replication(sharding, whole)
    for _, group in pairs(whole.groups) do
        for id, declared in pairs(host.lower(group.replicasets) or {}) do
            local replicaset = sharding[id]
            for name, instance in pairs(replicaset and replicaset.replicas or {}) do
                local scopes =
                    { host.lower(declared.instances[name]) or {}, declared, group, whole }
                instance.replication_anon = replication_option(scopes, 'anon') == true or nil
                replicaset.failover_mode = replication_option(scopes, 'failover') or 'off'
            end
        end
    end
end

---Any config but the one that Tarantool derives is returned as it is: an application may run
---routers of its own, for other clusters.
---@param cfg any
---@return any
function declarative.complete(cfg)
    local data = declarative.cluster_config()
    if not data or data.get('sharding.roles') == nil then
        return cfg
    end
    local is_derived, completed = pcall(data.sharding)
    ---@diagnostic disable-next-line: undefined-field
    if not is_derived or not table.equals(completed, cfg) then
        return cfg
    end
    add_replication(completed.sharding, data.whole)
    for name, value in pairs(role_options(data)) do
        if not host.is_null(value) then
            completed[name] = value
        end
    end
    return completed
end

return declarative
