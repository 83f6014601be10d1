-- What a router knows of the cluster, and what is wrong with it. Nothing here asks anyone.

local alerts = require('vshard.alerts')
local consts = require('vshard.consts')
local crud_alert = require('vshard.compat.crud.alert')
local errors = require('vshard.error')
local host = require('vshard.host')
local tasks = require('vshard.tasks')

local STATUS = consts.STATUS

local ALERT_BY_TROUBLE = { identity = 'IDENTITY_MISMATCH', denied = 'AUTHENTICATION_FAILED' }

local info = {}

---@param replicaset vshard.Replicaset
---@return 'available_rw'|'available_ro'|'unreachable'
local function availability(replicaset)
    if replicaset.master and replicaset.master.view.is_connected then
        return 'available_rw'
    end
    return replicaset.readers[1] and 'available_ro' or 'unreachable'
end

---@param object table The replicaset's public object.
---@param instance? vshard.Instance
---@return table
local function describe_instance(object, instance)
    if not instance then
        return { status = 'missing' }
    end
    local replica = object.replicas[instance.id]
    return {
        status = instance.view.is_connected and 'available' or 'unreachable',
        uri = instance.options.uri.safe,
        uuid = replica.uuid,
        name = replica.name == replica.id and replica.name or nil,
        network_timeout = instance.network_timeout,
    }
end

---@param replicaset vshard.Replicaset
---@param alert fun(status: integer, err: vshard.Error)
local function check_replicaset(replicaset, alert)
    local id, master = replicaset.id, replicaset.master
    if not master then
        alert(STATUS.ORANGE, replicaset:missing_master())
    elseif not master.view.is_connected then
        alert(STATUS.ORANGE, errors.new('UNREACHABLE_MASTER', id, master:describe()))
    end
    if master and replicaset.rivals[1] then
        local rivals = {}
        for i, rival in ipairs(replicaset.rivals) do
            rivals[i] = rival.label
        end
        alert(
            STATUS.RED,
            errors.new('MULTIPLE_MASTERS', id, master.label, table.concat(rivals, ', '))
        )
    end
    for _, instance in pairs(replicaset.instances) do
        local trouble = instance.view.trouble
        if trouble and ALERT_BY_TROUBLE[trouble.kind] then
            alert(
                STATUS.ORANGE,
                errors.new(ALERT_BY_TROUBLE[trouble.kind], instance.label, trouble.text)
            )
        end
    end
    if not replicaset.readers[1] or replicaset.readers[1] ~= replicaset.best_reader then
        alert(STATUS.YELLOW, errors.new('SUBOPTIMAL_REPLICA', id))
    end
    if availability(replicaset) == 'unreachable' then
        alert(
            STATUS.RED,
            errors.because(errors.new('UNREACHABLE_REPLICASET', id), replicaset:describe())
        )
    end
end

---The runtime's work for a replicaset, in the form of a service's info.
---@param name string
---@param problem? string
---@return table
local function task_info(name, problem)
    return {
        name = name,
        status = problem and 'error' or 'ok',
        status_idx = 0,
        activity = problem and 'searching' or 'idling',
        error = problem or '',
    }
end

---@param replicaset vshard.Replicaset
---@return table
local function services_of(replicaset)
    local failover = task_info('replicaset_failover')
    failover.replicas = {}
    for id, instance in pairs(replicaset.instances) do
        failover.replicas[id] =
            task_info('replica_failover', instance.view.trouble and instance:describe())
    end
    local problem = not replicaset.master and replicaset:describe() or nil
    local search = replicaset.is_auto and task_info('replicaset_master_search', problem) or nil
    return { failover = failover, master_search = search }
end

---@param router vshard.Router
---@param opts? { with_services: boolean? }
---@return table
function info.router(router, opts)
    local options, findings = router.config.options, router.findings
    local with_services = type(opts) == 'table' and opts.with_services
    local buckets = { available_ro = 0, available_rw = 0, unreachable = 0 }
    local result = {
        replicasets = {},
        bucket = buckets,
        alerts = {},
        status = STATUS.GREEN,
        identification_mode = options.identification_mode,
        is_enabled = router.is_enabled,
        services = with_services and { discovery = router.discovery:info() } or nil,
    }
    local function alert(status, err)
        result.status = math.max(result.status, status)
        table.insert(result.alerts, alerts.of_router(err))
    end
    for id, replicaset in pairs(router.cluster.replicasets) do
        local object, state = router.replicasets[id], availability(replicaset)
        buckets[state] = buckets[state] + replicaset.bucket_count
        result.replicasets[id] = {
            uuid = object.uuid,
            name = object.name,
            bucket = { [state] = replicaset.bucket_count },
            master = describe_instance(object, replicaset.master),
            replica = describe_instance(object, replicaset.reader),
            services = with_services and services_of(replicaset) or nil,
        }
        check_replicaset(replicaset, alert)
    end
    buckets.unknown = options.bucket_count - router.routes.known
    for _, check in ipairs({
        { STATUS.YELLOW, 'UNKNOWN_BUCKETS', buckets.unknown > 0 and buckets.unknown },
        { STATUS.RED, 'INVALID_CFG', findings.miscount },
        { STATUS.RED, 'DOUBLED_BUCKETS', findings.doubled },
        { STATUS.RED, 'LOST_BUCKETS', not router.miscount and findings.lost },
        { STATUS.YELLOW, 'CRUD_UNGUARDED', crud_alert(router) },
        { STATUS.YELLOW, 'BACKGROUND_TASK_FAILED', tasks.recent_crash() },
    }) do
        if check[3] then
            alert(check[1], errors.new(check[2], check[3]))
        end
    end
    return result
end

---@param router vshard.Router
---@param offset? integer
---@param limit? integer
---@return table<integer, table>
function info.buckets(router, offset, limit)
    local count = router.config.options.bucket_count
    offset, limit = host.lower(offset) or 0, host.lower(limit) or count
    if type(offset) ~= 'number' or type(limit) ~= 'number' then
        error('Usage: buckets_info(offset, limit)', 0)
    end
    local result = {}
    for bucket = math.max(math.floor(offset) + 1, 1), math.min(offset + limit, count) do
        local replicaset = router.routes.map[bucket]
        local object = replicaset and router.replicasets[replicaset.id] or {}
        local status = replicaset and availability(replicaset) or 'unknown'
        result[bucket] = { uuid = object.uuid, name = object.name, status = status }
    end
    return result
end

return info
