-- One round of generated applications, on a fresh cluster.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local fiber = require('fiber')
local paths = require('harness.paths')
local t = require('harness.test')

local round = {}

round.ENGINES = { 'memtx', 'mvcc', 'vinyl' }

local SYNCHRO_TIMEOUT = 1
-- Of each sort of difference.
local MOST_SHOWN = 10

-- Why this Tarantool cannot run such a round, or nil.
function round.lack(engine, is_sync)
    if Declared.is_at_least(2, 10) then
        return nil
    end
    return engine == 'mvcc' and 'MVCC is not ready before Tarantool 2.10'
        or is_sync and 'before 2.10, Tarantool cannot mix synchronous and other transactions'
        or nil
end

local function load(node, name, module)
    node:exec(function(root, global, module_name)
        package.path = root .. '/tests/?.lua;' .. package.path
        rawset(_G, global, require(module_name))
    end, paths.root, name, module)
end

-- The driver waits patiently for a storage, so a crash is noticed here.
local function drive(cluster, plan)
    local ended = fiber.channel(1)
    cluster.driver.timeout = 120 + plan.operations / 100 + plan.moves * 10
    fiber.create(function()
        ended:put({ pcall(cluster.driver.call, cluster.driver, 'driver.run', plan) })
    end)
    while true do
        local outcome = ended:get(0.2)
        for _, node in ipairs(cluster.storages) do
            t.ok(node:is_running(), node.name .. ' has crashed')
        end
        if outcome then
            return outcome[1] and outcome[2] or error(outcome[2], 0)
        end
    end
end

-- The options are { seed, engine, is_sync, operations, moves }. Returns the cluster, and
-- { differences, totals, met }.
function round.run(options)
    local lack = round.lack(options.engine, options.is_sync)
    if lack then
        t.skip(lack)
    end
    local traits = {
        engine = options.engine == 'vinyl' and 'vinyl' or 'memtx',
        can_yield = options.engine ~= 'memtx',
        is_sync = options.is_sync or nil,
        -- Early releases crash after a vinyl transaction whose first statement changes nothing.
        needs_first_write = options.engine == 'vinyl' and not Declared.is_at_least(2, 8),
    }
    -- One fault can hide another, so each even seed keeps only one of these habits.
    for i, habit in ipairs({ 'has_savepoints', 'switches_triggers_off', 'has_jobs' }) do
        traits[habit] = options.seed % 2 == 1 or options.seed / 2 % 3 == i % 3
    end
    local cluster = Cluster.start({
        replicasets = options.is_sync and { 2, 2 } or { 1, 1 },
        config = {
            bucket_count = 6,
            rebalancer_mode = 'off',
            memtx_use_mvcc_engine = options.engine == 'mvcc' or nil,
            checkpoint_count = 1,
            wal_max_size = 1024 * 1024,
        },
    })
    local sides = {}
    for i, replicaset in ipairs(cluster.replicasets) do
        local master = replicaset[1]
        local buckets = master:call('vshard.storage.buckets_discovery')
        table.sort(buckets)
        sides[i] = { id = replicaset.id, parking = table.remove(buckets), buckets = buckets }
        load(master, 'applications', 'applications.storage')
        if options.is_sync then
            master:call('box.ctl.promote')
        end
        master:call('applications.start', traits, sides[i].parking)
        if options.is_sync then
            master:call('box.cfg', {
                replication_synchro_quorum = 2,
                replication_synchro_timeout = SYNCHRO_TIMEOUT,
            })
        end
    end
    local config = table.deepcopy(cluster.config)
    -- With no log, Tarantool 2.6 crashes at the model's `box.on_commit`.
    config.wal_mode = Declared.is_at_least(2, 10) and 'none' or nil
    config.memtx_use_mvcc_engine = nil
    load(cluster:add_router('driver', config), 'driver', 'applications.driver')
    -- The driver compares all the rows without a yield, which takes a while on a busy machine.
    cluster.driver:exec(function()
        local set_max_slice = require('fiber').set_max_slice
        return set_max_slice and set_max_slice(600)
    end)
    return cluster,
        drive(cluster, {
            seed = options.seed,
            traits = traits,
            operations = options.operations,
            moves = options.moves,
            synchro_timeout = SYNCHRO_TIMEOUT,
            sides = sides,
        })
end

-- Raises an error unless the rows agree, and each kind of operation has met a moving bucket.
function round.judge(result)
    -- The shortest transactions show a cause best.
    table.sort(result.differences, function(a, b)
        return a.heading == b.heading and #a.text < #b.text or a.heading < b.heading
    end)
    local lines, shown = {}, {}
    for _, difference in ipairs(result.differences) do
        shown[difference.heading] = (shown[difference.heading] or 0) + 1
        if shown[difference.heading] <= MOST_SHOWN then
            table.insert(lines, difference.heading .. ': ' .. difference.text)
        end
    end
    if lines[1] then
        error(('%d differences\n%s'):format(#result.differences, table.concat(lines, '\n')), 0)
    end
    for kind, times in pairs(result.met) do
        t.ok(times > 0, 'this never met a moving bucket: ' .. kind)
    end
end

return round
