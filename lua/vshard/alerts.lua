-- The alerts that `info()` can give on a router and on a storage, each with what to do next, and
-- how severe every alert is. Those of the cluster's status are in src/status.

local errors = require('vshard.error')
local native = require('vshard.native')

local UPSTREAM = 'Read box.info.replication here: the upstream says why'
local LAG = "Check this instance's load, disk and clock, and the network"
local DOWNSTREAM = 'Start the replicas that are down, and read box.info.replication on the rest'
local MASTERS = 'Give each of them a master that this instance can reach'
local STATUS = '`vshard status` names the cause and the next step'

-- By name, the advice; or true where the error's own message ends with it.
---@type table<'router'|'storage', table<string, string|true>>
local ADVICE = {
    router = {
        AUTHENTICATION_FAILED = true,
        BACKGROUND_TASK_FAILED = true,
        CRUD_UNGUARDED = 'Run crud 1.7 and this release of vshard on every instance',
        DOUBLED_BUCKETS = true,
        IDENTITY_MISMATCH = true,
        INVALID_CFG = 'Restart this router with the bucket_count of the storages',
        LOST_BUCKETS = true,
        MISSING_MASTER = 'Give it one: `vshard status` says how for this config',
        MULTIPLE_MASTERS = true,
        SUBOPTIMAL_REPLICA = 'Bring back the instance that `vshard status` shows as down or behind',
        UNKNOWN_BUCKETS = 'If this lasts, bring back the replicaset that is down, '
            .. 'or in a new cluster call vshard.router.bootstrap()',
        UNREACHABLE_MASTER = 'Check its process and the network, or make a replica the master',
        UNREACHABLE_REPLICASET = 'Check its processes, the network, and the uris in this config',
    },
    storage = {
        BACKGROUND_TASK_FAILED = true,
        BUCKETS_UNVERIFIED = MASTERS,
        BUCKET_GC_ERROR = 'Mend what this names; the collector tries again by itself',
        DOUBLED_BUCKETS = true,
        HIGH_REPLICATION_LAG = LAG,
        IDLE_REFERENCE = 'Have that client drop it or disconnect, or wait for its end',
        INSTANCES_DIVERGED = STATUS,
        INVALID_REBALANCING = 'If this lasts, look for a second rebalancer with `vshard status`',
        LATE_WRITES = 'Read vshard.storage.late_writes(), apply what matters, and remove the file',
        LOW_REDUNDANCY = DOWNSTREAM,
        MISSING_MASTER = 'Give master = true to one instance, in every config',
        OUT_OF_SYNC = LAG,
        PEER_TOO_OLD = true,
        REBALANCING_BLOCKED = STATUS,
        RESTORE_PENDING = MASTERS,
        STALE_BUCKETS = 'Run `vshard doctor --repair`',
        UNREACHABLE_MASTER = UPSTREAM,
        UNREACHABLE_REPLICA = 'Start it, or read box.info.replication there. '
            .. 'If it is gone for good, remove it from the config',
        UNREACHABLE_REPLICASET = DOWNSTREAM,
        UNREPLICATED_WRITES = true,
    },
}

-- On a storage these are about replication, and the errors' own words would mislead.
local STORAGE_WORDS = {
    UNREACHABLE_MASTER = 'This replica does not follow the master of %s: %s',
    UNREACHABLE_REPLICASET = 'No replica of %s follows this master',
}

-- Calls fail, or data is at risk. The names that the cluster's status has too are graded there.
local IS_CRITICAL = { INVALID_CFG = true, UNREACHABLE_REPLICASET = true }

local alerts = { ADVICE = ADVICE }

---@param name string
---@return 'warning'|'critical'
function alerts.severity(name)
    local known = native.ALERTS[name]
    return known and known[1] or IS_CRITICAL[name] and 'critical' or 'warning'
end

---@param source 'router'|'storage'
---@param alert vshard.Alert
---@return vshard.Alert
local function advised(source, alert)
    local advice = ADVICE[source][alert[1]]
    if type(advice) == 'string' then
        alert[2] = ('%s. %s'):format(alert[2]:gsub('%.$', ''), advice)
    end
    return alert
end

---@param err vshard.Error
---@return vshard.Alert
function alerts.of_router(err)
    return advised('router', errors.as_alert(err))
end

---@param name string
---@param ... any The error's fields.
---@return vshard.Alert
function alerts.of_storage(name, ...)
    local alert = errors.alert(errors.code[name], ...)
    alert[2] = STORAGE_WORDS[name] and STORAGE_WORDS[name]:format(...) or alert[2]
    return advised('storage', alert)
end

return alerts
