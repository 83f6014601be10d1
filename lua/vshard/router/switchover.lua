-- `vshard.router.switchover`. The master does the work: see src/storage/role/switchover.rs.

local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')

local USAGE = 'Usage: switchover(replicaset_id[, {to = instance_id, timeout = seconds above 0}])'
-- After the answer, this router gets this long to see the master that it names.
local NEWS_TIME = 1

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

---@param replicaset vshard.Replicaset
---@param id? string
local function await_master(replicaset, id)
    local deadline = host.clock() + NEWS_TIME
    repeat
        local master = replicaset.master
    until not id or master and master.id == id or not replicaset:wait(deadline)
end

---@param replicaset vshard.Replicaset
---@param to? string
---@param timeout number
---@return string? master, any cause
local function ask_master(replicaset, to, timeout)
    local deadline = host.clock() + timeout
    local obstacle = replicaset.cluster.config.native:switchover_obstacle(replicaset.id)
    if obstacle or replicaset:is_switching() then
        return nil, obstacle or 'another switchover is under way'
    end
    local link, err = choice.link_to(replicaset, nil, deadline)
    if not link then
        return nil, err
    elseif not link.instance.view.can_switch then
        return nil, ('%s cannot hand over: %s'):format(link.instance.id, native.LACKS_SWITCHOVER)
    end
    local args = { 'switchover', to or host.NULL, deadline - host.clock() }
    return call.finish(call.start(link, call.SERVICE, args), deadline + native.SWITCHOVER_GRACE)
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
    local master, err = ask_master(replicaset, to, timeout)
    if master then
        await_master(replicaset, master)
        return true
    elseif errors.name_of(err) == 'SWITCHOVER_FAILED' then
        await_master(replicaset, host.lower(err.master))
        return nil, err
    end
    local known = replicaset.master and replicaset.master.id
    return nil, errors.new('SWITCHOVER_FAILED', replicaset.id, known, errors.describe(err))
end
