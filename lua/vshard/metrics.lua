-- Metrics of this process's routers and storage. Nothing is computed until someone collects
-- them: the call path only adds to the counters of cluster/stats.lua.

local alerts = require('vshard.alerts')
local host = require('vshard.host')
local native = require('vshard.native')
local stats = require('vshard.cluster.stats')

-- A router surveys the cluster for its metrics no more often than this, nor than once in so many
-- seconds for each instance.
local SURVEY_PAUSE, PAUSE_PER_INSTANCE = 2, 0.02
local SURVEY_TIMEOUT = 5

---@class vshard.Sample
---@field name string
---@field labels table<string, string|number>
---@field value number

---@alias vshard.Emit fun(labels: table<string, string|number>, value: number, suffix: string?)

---@class vshard.Family
---@field name string
---@field kind 'counter'|'gauge'|'histogram'
---@field help string
---@field read fun(emit: vshard.Emit)

---@type vshard.Family[]
local families = {}

---@param name string
---@param kind 'counter'|'gauge'|'histogram'
---@param help string
---@param read fun(emit: vshard.Emit)
local function define(name, kind, help, read)
    table.insert(families, { name = 'vshard_' .. name, kind = kind, help = help, read = read })
end

---@param visit fun(router: vshard.Router)
local function each_router(visit)
    local module = package.loaded['vshard.router']
    for _, router in pairs(module and module.internal.routers or {}) do
        if router.config then
            visit(router)
        end
    end
end

---@param visit fun(replicaset: vshard.Replicaset, labels: table)
local function each_replicaset(visit)
    each_router(function(router)
        for id, replicaset in pairs(router.cluster.replicasets) do
            visit(replicaset, { router = router.name, replicaset = id })
        end
    end)
end

---@param value_of fun(replicaset: vshard.Replicaset): number
---@return fun(emit: vshard.Emit)
local function by_replicaset(value_of)
    return function(emit)
        each_replicaset(function(replicaset, labels)
            emit(labels, value_of(replicaset))
        end)
    end
end

for _, counter in ipairs({
    { 'calls', 'Calls that have ended.' },
    { 'errors', 'Calls that returned an error.' },
    { 'retries', 'Attempts that were made again.' },
    { 'master_changes', 'Times that another instance became the master.' },
}) do
    local read = by_replicaset(function(replicaset)
        return replicaset.stats[counter[1]]
    end)
    define(('router_%s_total'):format(counter[1]), 'counter', counter[2], read)
end

define('router_call_seconds', 'histogram', 'Durations of calls.', function(emit)
    each_replicaset(function(replicaset, labels)
        local within = 0
        for i, count in ipairs(replicaset.stats.latency) do
            within = within + count
            local le = stats.BOUNDS[i] or math.huge
            emit({ router = labels.router, replicaset = replicaset.id, le = le }, within, '_bucket')
        end
        emit(labels, replicaset.stats.latency_sum, '_sum')
        emit(labels, within, '_count')
    end)
end)

define(
    'router_masterless_seconds_total',
    'counter',
    'Time with no known master.',
    by_replicaset(function(replicaset)
        local since = replicaset.stats.masterless_since
        return replicaset.stats.masterless_seconds + (since and host.clock() - since or 0)
    end)
)

define(
    'router_has_master',
    'gauge',
    '1 while the master is known and connected.',
    by_replicaset(function(replicaset)
        return replicaset.master and replicaset.master.view.is_connected and 1 or 0
    end)
)

define(
    'router_buckets',
    'gauge',
    'Buckets that the router knows to be there.',
    by_replicaset(function(replicaset)
        return replicaset.bucket_count
    end)
)

define('router_unknown_buckets', 'gauge', 'Buckets whose owner is not known.', function(emit)
    each_router(function(router)
        emit({ router = router.name }, router.config.options.bucket_count - router.routes.known)
    end)
end)

---The storage's state, if one is configured here.
---@return vshard.StorageState?
local function storage()
    local state = package.loaded['vshard.storage.state']
    return state and state.is_configured and state or nil
end

define('storage_buckets', 'gauge', 'Bucket records by state.', function(emit)
    local state = storage()
    if state then
        local buckets = require('vshard.storage.bucket.records')
        for status in pairs(native.statuses) do
            emit({ replicaset = state.replicaset.id, state = status }, buckets.count(status))
        end
    end
end)

for _, side in ipairs({ 'sent', 'received' }) do
    for _, unit in ipairs({ 'buckets', 'rows', 'bytes' }) do
        local help = ('The %s that transfers have %s.'):format(unit, side)
        define(('storage_%s_%s_total'):format(side, unit), 'counter', help, function(emit)
            local state = storage()
            if state then
                emit({ replicaset = state.replicaset.id }, state.core:condition()[side][unit])
            end
        end)
    end
end

for name, metric in pairs({
    pauses_total = { 'count', 'counter', 'How often a transfer has locked its buckets.' },
    pause_seconds_total = { 'seconds', 'counter', 'For how long transfers have locked buckets.' },
    longest_pause_seconds = { 'longest', 'gauge', 'The longest that a transfer has locked one.' },
}) do
    define('storage_transfer_' .. name, metric[2], metric[3], function(emit)
        local state = storage()
        if state then
            emit({ replicaset = state.replicaset.id }, state.core:condition().pauses[metric[1]])
        end
    end)
end

---@param value_of fun(sizes: table): number
---@return fun(emit: vshard.Emit)
local function of_sizes(value_of)
    return function(emit)
        local state = storage()
        if state then
            local sizes = require('vshard.storage.host.sizes')
            emit({ replicaset = state.replicaset.id }, value_of(sizes))
        end
    end
end

define(
    'storage_data_bytes',
    'gauge',
    'The rows of the sharded spaces.',
    of_sizes(function(sizes)
        return sizes.total_bytes()
    end)
)

for _, pair in ipairs({ { 'used', "Memtx's memory in use." }, { 'limit', 'memtx_memory.' } }) do
    local field, help = pair[1], pair[2]
    local read = of_sizes(function(sizes)
        return sizes.memory()[field]
    end)
    define(('storage_memory_%s_bytes'):format(field), 'gauge', help, read)
end

---@class vshard.LastSurvey
---@field status? vshard.ClusterStatus
---@field at number When it ended.
---@field is_running? boolean

---@type table<vshard.Cluster, vshard.LastSurvey>
local surveys = require('vshard.reload').keep('metrics', setmetatable({}, { __mode = 'k' }))

---Collecting never waits for the cluster: it gives the last survey, and starts the next.
---@param cluster vshard.Cluster
---@return vshard.LastSurvey
local function last_survey(cluster)
    local last, pause = surveys[cluster] or { at = -math.huge }, 0
    surveys[cluster] = last
    for _, replicaset in pairs(cluster.replicasets) do
        for _ in pairs(replicaset.instances) do
            pause = pause + PAUSE_PER_INSTANCE
        end
    end
    if not last.is_running and host.clock() > last.at + math.max(pause, SURVEY_PAUSE) then
        last.is_running = true
        host.spawn('vshard.survey', function()
            local ok, status = pcall(cluster.survey, cluster, SURVEY_TIMEOUT)
            last.status, last.at, last.is_running = ok and status or nil, host.clock(), false
        end)
    end
    return last
end

---@param visit fun(status: vshard.ClusterStatus, labels: table, age: number)
local function each_status(visit)
    each_router(function(router)
        local last = last_survey(router.cluster)
        if last.status then
            visit(last.status, { router = router.name }, host.clock() - last.at)
        end
    end)
end

define('cluster_buckets_to_move', 'gauge', 'Buckets that should move.', function(emit)
    each_status(function(status, labels)
        emit(labels, (status.rebalancer.progress or {}).buckets_left or 0)
    end)
end)

define('cluster_status_age_seconds', 'gauge', 'Time since the last survey.', function(emit)
    each_status(function(_, labels, age)
        emit(labels, age)
    end)
end)

define('alert', 'gauge', 'How many alerts of that name stand.', function(emit)
    ---@param labels table<string, string>
    ---@param possible table<string, any> These have a series even while they do not stand.
    ---@param standing table[]
    local function count(labels, possible, standing)
        local counts = {}
        for name in pairs(possible) do
            counts[name] = 0
        end
        for _, alert in ipairs(standing) do
            local name = alert.name or alert[1]
            counts[name] = (counts[name] or 0) + 1
        end
        for name, value in pairs(counts) do
            local all = { name = name, severity = alerts.severity(name) }
            all.source, all.router, all.replicaset = labels.source, labels.router, labels.replicaset
            emit(all, value)
        end
    end
    local of_status = {}
    for name, traits in pairs(native.ALERTS) do
        of_status[name] = not traits[2] or nil
    end
    each_status(function(status, labels)
        count({ source = 'cluster', router = labels.router }, of_status, status.alerts)
    end)
    each_router(function(router)
        local standing = require('vshard.router.info').router(router).alerts
        count({ source = 'router', router = router.name }, alerts.ADVICE.router, standing)
    end)
    local state = storage()
    if state then
        local labels = { source = 'storage', replicaset = state.replicaset.id }
        count(labels, alerts.ADVICE.storage, require('vshard.storage.status.info').full().alerts)
    end
end)

---@param family vshard.Family
---@return vshard.Sample[]
local function samples_of(family)
    local samples = {}
    family.read(function(labels, value, suffix)
        local name = family.name .. (suffix or '')
        table.insert(samples, { name = name, labels = labels, value = value })
    end)
    return samples
end

local ESCAPES = { ['\\'] = '\\\\', ['"'] = '\\"', ['\n'] = '\\n' }

---@param value string|number
---@return string
local function spell(value)
    if type(value) == 'string' then
        return (value:gsub('[\\"\n]', ESCAPES))
    end
    return value == math.huge and '+Inf' or ('%.15g'):format(value)
end

local metrics = {}

---All metrics in Prometheus's text format.
---@return string
function metrics.prometheus()
    if host.catch_up then
        host.catch_up()
    end
    local lines = {}
    for _, family in ipairs(families) do
        local samples = samples_of(family)
        if samples[1] then
            table.insert(lines, ('# HELP %s %s\n'):format(family.name, family.help))
            table.insert(lines, ('# TYPE %s %s\n'):format(family.name, family.kind))
        end
        for _, sample in ipairs(samples) do
            local labels = {}
            for name, value in pairs(sample.labels) do
                table.insert(labels, name .. '="' .. spell(value) .. '"')
            end
            table.sort(labels)
            local series = sample.name .. '{' .. table.concat(labels, ',') .. '}'
            table.insert(lines, series .. ' ' .. spell(sample.value) .. '\n')
        end
    end
    return table.concat(lines)
end

---A family as a collector of Tarantool's `metrics` module.
---@param family vshard.Family
---@param registry any
---@return table
local function collector_of(family, registry)
    local collector = { name = family.name, kind = family.kind, help = family.help, metainfo = {} }
    function collector.set_registry() end
    function collector.collect()
        local observations, now = {}, require('fiber').time64()
        for i, sample in ipairs(samples_of(family)) do
            for name, value in pairs(registry.label_pairs or {}) do
                sample.labels[name] = sample.labels[name] or value
            end
            observations[i] = {
                metric_name = sample.name,
                label_pairs = sample.labels,
                value = sample.value,
                timestamp = now,
            }
        end
        return observations
    end
    return collector
end

---Registers with Tarantool's `metrics` module, and says whether there is one. Loading vshard
---does this; do it again after `metrics.clear()`.
---@return boolean
function metrics.register()
    local is_loaded, module = pcall(require, 'metrics')
    local registry = is_loaded and type(module) == 'table' and module.registry
    if not registry then
        return false
    end
    for _, family in ipairs(families) do
        local collector = collector_of(family, registry)
        registry:unregister(collector)
        registry:register(collector)
    end
    return true
end

if host.is_tarantool then
    -- An application may have a module of its own by that name.
    pcall(metrics.register)
end

return metrics
