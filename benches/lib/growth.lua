-- What the rebalancing scenarios share: two replicasets of two grow to three under writes, and
-- then every row on every instance is checked.

local Cluster = require('harness.cluster')
local clock = require('clock')
local clusters = require('benches.lib.clusters')
local fiber = require('fiber')
local figures = require('benches.report.figures')
local t = require('harness.test')

local growth = {}

local WRITE_TIMEOUT = 120
local BALANCE_TIMEOUT = 3600

-- The default `rebalancer_disbalance_threshold`, within which a rebalancer may stop.
local DISBALANCE = 0.01

-- A balance that lasts this long is the end, not a pause between two transfers.
local QUIET_SECONDS = 0.3

-- The most that upstream allows, and our default. Its own default is 1.
local BEST_SETTINGS = { rebalancer_max_sending = 15 }

-- The writes run this long before the rebalancing, for their latency at rest.
local REST_SECONDS = 3

-- Replicas catch up after each slice of the rows.
local LOAD_SLICE = 250000

---Two replicasets that hold `data`, and an empty third that no other instance knows of yet.
---@param kind string
---@param data bench.Data
---@param share number of each replicaset's buckets, the part that gets its rows
---@param options? table
---@return table cluster
---@return integer[] filled the buckets that got rows
local function prepare(kind, data, share, options)
    local shape = { replicasets = 2, size = 2, buckets = data.buckets, options = options }
    local cluster = clusters.start(kind, shape)
    local filled = {}
    local newcomer = cluster:describe_replicaset(2)
    Cluster.each(cluster.replicasets, function(replicaset)
        if replicaset == newcomer then
            clusters.start_replicaset(cluster, newcomer)
        end
        clusters.run(replicaset[1], 'rows.add_spaces', data.empty_spaces or 0)
        if replicaset == newcomer then
            return
        end
        local owned, buckets = clusters.run(replicaset[1], 'rows.buckets'), {}
        for i = 1, math.floor(#owned * share + 0.5) do
            buckets[i] = owned[i]
            table.insert(filled, owned[i])
        end
        for first = 1, data.rows, LOAD_SLICE do
            local last = math.min(first + LOAD_SLICE - 1, data.rows)
            clusters.run(replicaset[1], 'rows.load', data, buckets, first, last)
            cluster:sync(replicaset)
        end
    end)
    return cluster, filled
end

---@param cluster table
local function watch_memory(cluster)
    Cluster.each(cluster.storages, function(node)
        clusters.run(node, 'memory.watch')
    end)
end

---The most extra memory that any one storage has needed, in megabytes.
---@param cluster table
---@return number
local function extra_memory(cluster)
    local most = 0
    for _, node in ipairs(cluster.storages) do
        most = math.max(most, clusters.run(node, 'memory.peak_extra'))
    end
    return most / 1e6
end

---The masters' bucket counts as a text, if they are balanced and nothing is left to collect.
---@param cluster table
---@param buckets integer
---@return string?
local function balance(cluster, buckets)
    local ideal, counts, total = buckets / #cluster.replicasets, {}, 0
    for i, replicaset in ipairs(cluster.replicasets) do
        counts[i] = replicaset[1]:exec(function(least, most)
            local space = box.space._bucket
            local count = space:len()
            return count >= least
                and count <= most
                and space.index.status:count('active') == count
                and count
        end, math.floor(ideal * (1 - DISBALANCE)), math.ceil(ideal * (1 + DISBALANCE)))
        if not counts[i] then
            return nil
        end
        total = total + counts[i]
    end
    return total == buckets and table.concat(counts, ' ') or nil
end

---Waits until the new replicaset serves its share of the buckets, and returns when it did.
---@param cluster table
---@param buckets integer
---@return number
local function wait_for_share(cluster, buckets)
    cluster.c1.timeout = BALANCE_TIMEOUT
    return cluster.c1:exec(function(least)
        while box.space._bucket.index.status:count('active') < least do
            require('fiber').sleep(0.01)
        end
        return require('clock').monotonic()
    end, math.floor(buckets / #cluster.replicasets * (1 - DISBALANCE)))
end

---Waits for the end of rebalancing, and returns when it came.
---@param cluster table
---@param buckets integer
---@return number
local function wait_for_balance(cluster, buckets)
    local deadline = clock.monotonic() + BALANCE_TIMEOUT
    repeat
        local counts, now = balance(cluster, buckets), clock.monotonic()
        fiber.sleep(counts and QUIET_SECONDS or 0.01)
        if counts and counts == balance(cluster, buckets) then
            return now
        end
    until now > deadline
    error('the cluster did not become balanced')
end

---Raises unless each bucket has one owner, whose instances all hold its rows and no other does.
---@param cluster table
---@param data bench.Data
---@param writes bench.Writes
local function verify(cluster, data, writes)
    local doubtful, owners, found = {}, {}, {}
    for i, failure in ipairs(writes.failures) do
        doubtful[i] = failure.id
    end
    cluster:sync()
    Cluster.each(cluster.storages, function(node)
        local buckets = clusters.run(node, 'rows.buckets')
        local loaded, written =
            clusters.run(node, 'rows.verify', data, buckets, writes.last, doubtful)
        found[node] = { buckets = buckets, loaded = loaded, written = written }
    end)
    local total = { buckets = 0, loaded = 0, written = 0 }
    for _, replicaset in ipairs(cluster.replicasets) do
        local master = found[replicaset[1]]
        t.eq(found[replicaset[2]], master, 'the replica of ' .. replicaset.name)
        for _, bucket in ipairs(master.buckets) do
            t.eq(owners[bucket], nil, 'a second owner of bucket ' .. bucket)
            owners[bucket] = replicaset.name
        end
        total.buckets = total.buckets + #master.buckets
        total.loaded = total.loaded + master.loaded
        total.written = total.written + master.written
    end
    local acknowledged = writes.last - data.rows - #doubtful
    t.eq(total, { buckets = data.buckets, loaded = data.rows, written = acknowledged })
end

---@param kind string
---@param plan bench.GrowthPlan
---@param options? table
---@return table<string, number>
local function rebalance(kind, plan, options)
    local data, has_p99 = plan.data, plan.shows_p99
    local cluster = prepare(kind, data, 1, options)
    -- The rebalancer, on a1, is told last: it never meets an instance with the old config.
    cluster:apply({ cluster.router, cluster.a2, cluster.b1, cluster.b2 })
    clusters.discover(cluster.router)
    -- It has only just started, and may still be waiting to reconnect to its replica.
    t.wait('the new master to be ready', function()
        return cluster.c1:call('vshard.storage.rebalancer_request_state')
    end)
    watch_memory(cluster)
    clusters.run(cluster.router, 'writer.start', data, plan.write_rate, WRITE_TIMEOUT)
    clusters.run(cluster.router, 'writer.first_answer', cluster.a1.name)
    clusters.run(cluster.router, 'writer.first_answer', cluster.b1.name)
    clusters.run(cluster.router, 'writer.take_p99')
    fiber.sleep(has_p99 and REST_SECONDS or 0)
    local p99_at_rest = clusters.run(cluster.router, 'writer.take_p99')

    local began = clock.monotonic()
    cluster:apply({ cluster.a1 })
    local served = wait_for_share(cluster, data.buckets) - began
    local seconds = wait_for_balance(cluster, data.buckets) - began

    local writes = clusters.run(cluster.router, 'writer.stop')
    local p99 = clusters.run(cluster.router, 'writer.take_p99')
    cluster:sync()
    local memory = extra_memory(cluster)
    verify(cluster, data, writes)
    clusters.stop(cluster)
    return {
        served = served,
        seconds = seconds,
        p99 = has_p99 and p99 or nil,
        p99_at_rest = has_p99 and p99_at_rest or nil,
        slowdown = has_p99 and p99 / p99_at_rest or nil,
        failed = #writes.failures,
        slowest = writes.slowest * 1e3,
        memory = memory,
    }
end

---Copies the third of the rows that rebalancing would move, until the new replica has them.
---@param kind string
---@param plan bench.GrowthPlan
---@return table<string, number>
local function plain_copy(kind, plan)
    local data = plan.data
    local cluster, buckets = prepare(kind, data, 1 / 3)
    local sources, count = { cluster.a1, cluster.b1 }, 0
    for _, node in ipairs(sources) do
        count = count + node:exec(function()
            return box.space.kv:len()
        end)
    end
    clusters.run(cluster.c1, 'copy.listen')
    watch_memory(cluster)

    local began = clock.monotonic()
    Cluster.each(sources, function(node)
        clusters.run(node, 'copy.send', cluster.c1.config.uri)
    end)
    cluster:sync(cluster.c)
    local seconds = clock.monotonic() - began

    local memory = extra_memory(cluster)
    Cluster.each(cluster.c, function(node)
        t.eq(clusters.run(node, 'rows.verify', data, buckets, data.rows, {}), count)
    end)
    clusters.stop(cluster)
    return { served = seconds, memory = memory }
end

---@class bench.GrowthPlan
---@field data bench.Data
---@field write_rate number writes a second
---@field rounds integer
---@field shows_defaults? boolean upstream also runs on its default settings
---@field shows_p99? boolean it lasts long enough for a percentile of its writes
---@field targets {served: number?, slowest: number?, memory: number?}

---@param settings bench.Settings
---@param plan bench.GrowthPlan
---@return bench.Scenario
function growth.scenario(settings, plan)
    local data, targets = plan.data, plan.targets
    return {
        title = ('Rebalancing %s buckets, %s rows%s'):format(
            figures.whole(data.buckets),
            figures.whole(data.rows),
            data.empty_spaces and (', %d more spaces'):format(data.empty_spaces) or ''
        ),
        limit = 'a plain copy of as many rows, with no writes and no deletion',
        rounds = plan.rounds,
        is_tuned = plan.shows_defaults,
        metrics = {
            {
                key = 'served',
                label = 'Until the new replicaset serves its share',
                unit = 's',
                times = targets.served,
            },
            {
                key = 'seconds',
                label = 'Until collected',
                default_label = 'Until collected, with upstream on its defaults',
                unit = 's',
                times = 1,
            },
            { key = 'p99', label = 'p99 of the writes meanwhile', unit = 'ms', times = 10 },
            { key = 'p99_at_rest', label = 'p99 of the writes at rest', unit = 'ms', times = 1 },
            { key = 'slowdown', label = 'The first p99 over the second', unit = '', at_most = 3 },
            { key = 'failed', label = 'Failed writes', unit = '', at_most = 0 },
            { key = 'slowest', label = 'Slowest write', unit = 'ms', times = targets.slowest },
            { key = 'memory', label = 'Extra memory', unit = 'MB', at_most = targets.memory },
        },
        open = function(side)
            return function()
                local run = side == 'limit' and plain_copy or rebalance
                local options = side == 'upstream' and BEST_SETTINGS or nil
                return run(clusters.kind(side, settings), plan, options)
            end
        end,
    }
end

return growth
