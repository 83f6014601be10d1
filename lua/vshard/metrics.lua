-- Metrics of this process's routers and storage. Nothing is computed until someone collects
-- them: the call path only adds to the counters of cluster/stats.lua.

local host = require('vshard.host')
local native = require('vshard.native')
local stats = require('vshard.cluster.stats')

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
