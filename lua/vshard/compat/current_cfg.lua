-- `current_cfg` of a router or a storage: the table that `cfg` was given, with the defaults filled
-- in. It is a copy that can be edited and given to `cfg` again, so it holds the passwords.

local consts = require('vshard.consts')
local declarative = require('vshard.declarative')
local host = require('vshard.host')

---@param config vshard.Config
---@param keeps_box_options boolean
---@return table
return function(config, keeps_box_options)
    local cfg, options = config:copy_source(), config.options
    for key, value in pairs(options) do
        if key ~= 'sharding' and key ~= 'failover' then
            cfg[key] = value
        end
    end
    for key, value in pairs(options.failover) do
        cfg['failover_' .. key] = value
    end
    cfg.rebalancer_bucket_send_timeout = options.rebalancer_bucket_send_timeout
        or consts.TIMEOUT_INFINITY
    for _, replicaset in pairs(cfg.sharding) do
        replicaset.weight = host.lower(replicaset.weight) or 1
        if declarative.cluster_config() then
            -- Tarantool expects its own table back, and this was added to it.
            replicaset.failover_mode = nil
        end
    end
    for _, key in ipairs(keeps_box_options and {} or config.box_keys) do
        cfg[key] = nil
    end
    return cfg
end
