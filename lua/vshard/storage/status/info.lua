-- What a storage says about itself: `vshard.storage.info`, and the short answer for routers.

local alerts = require('vshard.alerts')
local buckets = require('vshard.storage.bucket.records')
local consts = require('vshard.consts')
local host = require('vshard.host')
local late_writes = require('vshard.storage.bucket.late_writes')
local members = require('vshard.storage.members')
local problems = require('vshard.storage.status.problems')
local role = require('vshard.storage.setup.role')
local routers = require('vshard.storage.status.routers')
local state = require('vshard.storage.state')
local stored_count = require('vshard.storage.stored_count')
local synchro = require('vshard.storage.bucket.rows.synchro')
local tasks = require('vshard.tasks')

local STATUS = consts.STATUS

local info = {}

---The master, as far as this instance knows, unless that is this instance.
---@return vshard.Instance?
local function other_master()
    local master = state.replicaset.master
    if state.is_master or master == state.instance then
        return nil
    end
    return master
end

---@return table? health Nil while the master is not known.
local function health()
    if state.is_master then
        return { master_upstream = { status = 'follow', idle = 0, lag = 0 } }
    end
    local master = other_master()
    local upstream = master and (members.entry(master) or {}).upstream
    if not upstream then
        return master and setmetatable({}, { __serialize = 'map' })
    end
    return {
        master_upstream = { status = upstream.status, idle = upstream.idle, lag = upstream.lag },
    }
end

---@class vshard.InfoOptions
---@field extended? boolean
---@field with_health? boolean
---@field timeout? number
---@field router? table This and the next come from src/runtime/introduction.rs.
---@field outline? true|table

---Brings up to date what `_call('info')` tells. May yield.
---@param opts vshard.InfoOptions
function info.prepare(opts)
    role.refresh()
    if opts.with_health and not state.is_master then
        local _, err = state.replicaset:await_master(host.clock() + (host.lower(opts.timeout) or 0))
        if err then
            error(err, 0)
        end
    end
end

---Completes the answer to `_call('info')`.
---@param answer table The protocols' part.
---@param opts vshard.InfoOptions
---@return table
function info.brief(answer, opts)
    answer.name = box.info.name
    if box.cfg.replication_anon and state.config:names_are_keys() then
        answer.name = state.instance.id -- Tarantool gives it none, and callers check it.
    end
    if opts.extended or opts.with_health then
        answer.health = health()
    end
    local extended = answer.extended
    if extended then
        local highest = buckets.space() and buckets.space().index[0]:max()
        extended.term, extended.bucket_count = role.term(), state.config.options.bucket_count
        extended.highest_bucket = highest and highest[1]
        -- Routers of release 0.2 read this before they send sessions and batches.
        extended.has_reads = true
        extended.has_row_calls = true
        extended.lacks_count = not stored_count.get() and synchro.permits(box.space._schema) or nil
        extended.wants_outline = routers.note_check(opts.router, opts.outline)
    end
    return answer
end

---@alias vshard.Raise fun(status: integer, name: string, ...: any)

---@param seconds number
---@return integer status
local function grade(seconds)
    if seconds >= consts.REPLICATION_THRESHOLD_FAIL then
        return STATUS.RED
    elseif seconds >= consts.REPLICATION_THRESHOLD_HARD then
        return STATUS.ORANGE
    end
    return STATUS.YELLOW
end

---@param master vshard.Instance
---@param raise vshard.Raise
---@return table
local function replication_of_replica(master, raise)
    local upstream = (members.entry(master) or {}).upstream
    if not upstream then
        raise(STATUS.YELLOW, 'UNREACHABLE_MASTER', state.replicaset.id, 'it has no link to it')
        return {}
    elseif upstream.status ~= 'follow' then
        local cause = upstream.status .. (upstream.message and ', ' .. upstream.message or '')
        raise(grade(upstream.idle or 0), 'UNREACHABLE_MASTER', state.replicaset.id, cause)
        return { status = upstream.status, idle = upstream.idle }
    elseif upstream.lag >= consts.REPLICATION_THRESHOLD_SOFT then
        local status = grade(upstream.lag)
        raise(
            status,
            status == STATUS.RED and 'OUT_OF_SYNC' or 'HIGH_REPLICATION_LAG',
            upstream.lag
        )
    end
    return { status = upstream.status, lag = upstream.lag }
end

---@param raise vshard.Raise
---@return table
local function replication_of_master(raise)
    local stalled, following = members.stalled()
    for _, id in ipairs(stalled) do
        raise(STATUS.YELLOW, 'UNREACHABLE_REPLICA', id)
    end
    if stalled[1] and following == 0 then
        raise(STATUS.RED, 'UNREACHABLE_REPLICASET', state.replicaset.id)
    elseif stalled[1] and following == 1 then
        raise(STATUS.ORANGE, 'LOW_REDUNDANCY')
    end
    return { status = 'master' }
end

---@param condition table
---@param raise vshard.Raise
local function check_services(condition, raise)
    for _, replicaset in pairs(state.cluster.replicasets) do
        for _, instance in pairs(replicaset.instances) do
            if instance.link and instance.link.kind == 'old' then
                raise(STATUS.ORANGE, 'PEER_TOO_OLD', instance.label)
            end
        end
    end
    local found = problems(condition)
    if found.obstacle then
        raise(STATUS.YELLOW, 'REBALANCING_BLOCKED', found.obstacle)
    end
    if found.blocker then
        raise(STATUS.YELLOW, 'REBALANCING_BLOCKED', found.blocker)
    end
    if found.collector then
        raise(STATUS.YELLOW, 'BUCKET_GC_ERROR', found.collector)
    end
    if condition.idle_reference then
        raise(STATUS.YELLOW, 'IDLE_REFERENCE', condition.idle_reference)
    end
    if tasks.recent_crash() then
        raise(STATUS.YELLOW, 'BACKGROUND_TASK_FAILED', tasks.recent_crash())
    end
end

---@param succession table See src/storage/take_over/missing.rs.
---@param raise vshard.Raise
local function check_succession(succession, raise)
    for _, pair in ipairs(succession.lacks) do
        raise(STATUS.RED, 'UNREPLICATED_WRITES', pair[1], pair[2])
    end
    if succession.late > 0 then
        local text = '%d changes of another instance arrived after this one began to take writes'
        raise(STATUS.RED, 'INSTANCES_DIVERGED', text:format(succession.late))
    end
    for _, pair in ipairs(members.conflicts()) do
        local text = 'the changes of %s conflict with those here: %s'
        raise(STATUS.RED, 'INSTANCES_DIVERGED', text:format(pair[1], pair[2]))
    end
end

---@param disputes [integer, string][] Buckets, each with the other replicaset that claims it.
---@return string
local function name_disputes(disputes)
    local names = {}
    for i, dispute in ipairs(disputes) do
        names[i] = ('%d (%s)'):format(dispute[1], dispute[2])
    end
    return table.concat(names, ', ')
end

---@param findings table See src/storage/ownership/mod.rs.
---@param raise vshard.Raise
local function check_ownership(findings, raise)
    local unheard = table.concat(findings.unheard, ', ')
    if unheard ~= '' and findings.is_marked then
        raise(STATUS.RED, 'RESTORE_PENDING', unheard)
    elseif unheard ~= '' then
        raise(STATUS.YELLOW, 'BUCKETS_UNVERIFIED', unheard)
    end
    if findings.stale_count > 0 then
        raise(STATUS.RED, 'STALE_BUCKETS', findings.stale_count, name_disputes(findings.stale))
    end
    if findings.doubled[1] then
        raise(STATUS.RED, 'DOUBLED_BUCKETS', name_disputes(findings.doubled))
    end
end

---@param replicaset vshard.Replicaset
---@return table
local function describe_replicaset(replicaset)
    local by_name, master = state.config:names_are_keys(), replicaset.master
    local description = {
        master = replicaset.is_auto and 'auto' or 'missing',
    }
    if by_name then
        description.uuid, description.name = replicaset.options.uuid, replicaset.id
    else
        description.uuid = replicaset.id
    end
    if master and not replicaset.is_auto then
        local view, link_state = master.view, nil
        if view.is_connected then
            link_state = 'active'
        elseif view.trouble then
            link_state = 'error_reconnect'
        end
        description.master = {
            uri = master.options.uri.safe,
            uuid = view.is_connected and master.options.uuid or nil,
            name = by_name and master.id or nil,
            state = link_state,
            error = view.trouble and view.trouble.text,
        }
    end
    return description
end

---@param opts? { with_services: boolean? }
---@return table
function info.full(opts)
    local own, result = state.replicaset, { alerts = {}, status = STATUS.GREEN, replicasets = {} }
    local function raise(status, name, ...)
        table.insert(result.alerts, alerts.of_storage(name, ...))
        result.status = math.max(result.status, status)
    end
    role.refresh()
    if not own.is_auto and not own.master then
        raise(STATUS.ORANGE, 'MISSING_MASTER', own.id)
    end
    local master = other_master()
    if state.is_master then
        result.replication = replication_of_master(raise)
    elseif master then
        result.replication = replication_of_replica(master, raise)
    else
        result.replication = { status = 'slave' }
    end
    local condition = state.core:condition()
    check_services(condition, raise)
    check_succession(condition.succession, raise)
    check_ownership(condition.ownership, raise)
    local late = late_writes.summary()
    if late then
        result.late_writes = late
        raise(STATUS.YELLOW, 'LATE_WRITES', late.saved, late.path, late.unsaved)
    end

    result.bucket = {
        lock = own.options.lock or nil,
        total = buckets.count(),
        active = buckets.count('active') + buckets.count('pinned'),
        garbage = buckets.count('sent') + buckets.count('garbage'),
    }
    for _, status in ipairs({ 'pinned', 'readonly', 'sending', 'receiving' }) do
        result.bucket[status] = buckets.count(status)
    end
    if result.bucket.sending > 0 and result.bucket.receiving > 0 then
        raise(STATUS.YELLOW, 'INVALID_REBALANCING')
    end
    for id, replicaset in pairs(state.cluster.replicasets) do
        result.replicasets[id] = describe_replicaset(replicaset)
    end
    result.identification_mode = state.config.options.identification_mode
    result.uri, result.is_enabled = state.instance.options.uri.safe, state.is_enabled
    if type(opts) == 'table' and opts.with_services then
        local services, rebalancer = condition.services, condition.rebalancer
        result.services, services.instance_watch = services, role.watcher:info()
        if rebalancer then
            services.rebalancer.ideal = rebalancer.ideal
            services.rebalancer.activity = rebalancer.is_paused and 'disabled'
                or services.rebalancer.activity
        end
    end
    return result
end

return info
