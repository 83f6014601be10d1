-- The test harness's clusters as a user would configure them, and the way to run the modules
-- of benches/node/ on their processes.

local Cluster = require('harness.cluster')
local memory = require('benches.node.memory')
local paths = require('harness.paths')
local popen = require('popen')
local t = require('harness.test')

local clusters = {}

clusters.DEFAULT_BUCKET_COUNT = 3000

-- Address space only: Tarantool touches what the rows need.
local MEMTX_MEMORY = memory.read('/proc/meminfo', 'MemTotal') / 4
local NODE_TIMEOUT = 3600

-- Each replicaset waits a second for its members to meet, so many start side by side.
local STARTING_AT_ONCE = 6

-- The clusters that are up, each with its sweeper.
local running = {}

---Starts a process that removes `dir` if this one ends first. After Ctrl-C the nodes end by
---themselves, but would leave gigabytes of WAL behind.
---@param dir string
---@return table handle
local function start_sweeper(dir)
    local argv = { '/bin/sh', '-c', 'read -r _; sleep 1; rm -rf "$0"', dir }
    return assert(popen.new(argv, { stdin = popen.opts.PIPE, setsid = true, keep_child = true }))
end

---Calls `module.function` of benches/node/ on a node.
---@param node table
---@param name string
---@return any ...
function clusters.run(node, name, ...)
    node.timeout = NODE_TIMEOUT
    return node:exec(function(pattern, module, member, ...)
        if not package.path:find(pattern, 1, true) then
            package.path = package.path .. ';' .. pattern
        end
        return require('benches.node.' .. module)[member](...)
    end, paths.root .. '/?.lua', name:match('^[^.]+'), name:match('[^.]+$'), ...)
end

---Which vshard the storages of a side run. The bare sides use them as plain servers.
---@param side bench.Side
---@param settings bench.Settings
---@return string
function clusters.kind(side, settings)
    if side == 'ours' or side == 'upstream' or side == 'previous' then
        return side
    end
    return settings.runs.upstream and 'upstream' or 'ours'
end

---Starts a replicaset that the cluster has described.
---@param cluster table
---@param replicaset table
function clusters.start_replicaset(cluster, replicaset)
    cluster:start_replicaset(replicaset)
    for _, node in ipairs(replicaset) do
        clusters.run(node, 'procedures.install')
    end
end

---Waits until a router knows where every bucket is.
---@param router table
function clusters.discover(router)
    t.wait('bucket discovery', function()
        return router:exec(function()
            vshard.router.discovery_wakeup()
            return vshard.router.info().bucket.available_rw == vshard.router.bucket_count()
        end)
    end, 120)
end

---@class bench.Shape
---@field replicasets integer
---@field size integer of each
---@field buckets? integer
---@field engine? string
---@field options? table

---A bootstrapped cluster of auto replicasets whose `router` knows every bucket.
---@param kind string
---@param shape bench.Shape
---@return table
function clusters.start(kind, shape)
    local cluster = Cluster.new({ kind = kind, engine = shape.engine })
    running[cluster] = start_sweeper(cluster.dir)
    -- The harness's own config shortens replication timeouts for the sake of tests.
    cluster.config = {
        sharding = {},
        bucket_count = shape.buckets or clusters.DEFAULT_BUCKET_COUNT,
        memtx_memory = MEMTX_MEMORY,
        feedback_enabled = false,
    }
    for name, value in pairs(shape.options or {}) do
        cluster.config[name] = value
    end
    local queue = {}
    for i = 1, shape.replicasets do
        queue[i] = cluster:describe_replicaset(shape.size)
    end
    -- Names are optional, and those past the end of the alphabet are not text.
    for _, node in ipairs(cluster.storages) do
        node.config.name = nil
    end
    Cluster.each({ unpack(queue, 1, STARTING_AT_ONCE) }, function()
        while #queue > 0 do
            clusters.start_replicaset(cluster, table.remove(queue))
        end
    end)
    local router = cluster:add_router('router')
    t.wait('the bootstrap', function()
        return router:call('vshard.router.bootstrap', { timeout = 30, if_not_bootstrapped = true })
    end, 120)
    cluster:sync()
    clusters.discover(router)
    return cluster
end

---@param cluster table
---@return string[]
function clusters.master_uris(cluster)
    local uris = {}
    for i, replicaset in ipairs(cluster.replicasets) do
        uris[i] = replicaset[1].config.uri
    end
    return uris
end

---CPU seconds that a node has used, over all its threads.
---@param node table
---@return number
function clusters.cpu(node)
    return node:exec(function()
        return require('clock').proc()
    end)
end

---@param cluster table
---@param keep_logs? boolean
function clusters.stop(cluster, keep_logs)
    -- All die together, or the harness would wait for each in turn.
    for _, node in ipairs(cluster.nodes) do
        if node:is_running() then
            node:signal('SIGKILL')
        end
    end
    cluster:destroy(keep_logs)
    running[cluster]:kill()
    running[cluster]:close()
    running[cluster] = nil
end

---@param keep_logs? boolean
function clusters.stop_all(keep_logs)
    for cluster in pairs(running) do
        clusters.stop(cluster, keep_logs)
    end
end

return clusters
