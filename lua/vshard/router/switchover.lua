-- `vshard.router.switchover`. The protocol is in src/router/switchover.rs.

local driver = require('vshard.driver')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')

local USAGE = 'Usage: switchover(replicaset_id[, {to = instance_id, timeout = seconds above 0}])'

---@param opts any
---@return string? to, number timeout
local function read_options(opts)
    opts = host.lower(opts) or {}
    if type(opts) ~= 'table' then
        error(USAGE, 0)
    end
    for key in pairs(opts) do
        if key ~= 'to' and key ~= 'timeout' then
            error(USAGE, 0)
        end
    end
    local to, timeout = host.lower(opts.to), host.lower(opts.timeout)
    timeout = timeout == nil and native.SWITCHOVER_TIMEOUT or timeout
    if type(timeout) ~= 'number' or timeout ~= timeout or timeout <= 0 then
        error(USAGE, 0)
    elseif to ~= nil and type(to) ~= 'string' then
        error(USAGE, 0)
    end
    return to, math.min(timeout, host.FOREVER)
end

---@param router vshard.Router
---@param replicaset_id string
---@param opts? { to: string?, timeout: number? }
---@return true?, vshard.Error?
return function(router, replicaset_id, opts)
    local to, timeout = read_options(opts)
    if type(replicaset_id) ~= 'string' then
        error(USAGE, 0)
    end
    local replicaset = router.cluster:find(replicaset_id)
    if not replicaset then
        return nil, errors.new('NO_SUCH_REPLICASET', replicaset_id)
    end
    local network, config = router.cluster.network, router.cluster.config.native
    local _, err = driver.finish(native.switch_over(network, config, replicaset.id, to, timeout))
    if err then
        return nil, err
    end
    return true
end
