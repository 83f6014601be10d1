-- Many switchovers under every kind of call, while buckets move. SWITCHOVERS sets how many.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local succession = require('harness.succession')
local t = require('harness.test')
local transfers = require('harness.transfers')

local SWITCHOVERS = tonumber(os.getenv('SWITCHOVERS')) or 30
local HAS_CRUD = (os.getenv('CRUD_LUA_PATH') or '') ~= ''
-- A direct call follows no bucket, so one that moves can fail it with no switchover at all.
local PINNED = { 1, 30 }

local function prepare_storages(cluster)
    for _, replicaset in ipairs(cluster.replicasets) do
        replicaset[1]:exec(function(pinned)
            box.schema.space.create('local_steps'):create_index('pk')
            for _, id in ipairs(pinned) do
                vshard.storage.bucket_pin(id)
            end
        end, PINNED)
        for _, node in ipairs(replicaset) do
            cluster:sync(replicaset)
            node:exec(function(has_crud)
                -- Inserts `id` and `id + 1`, and yields in between.
                rawset(_G, 'two_steps', function(space, id, bucket, kind)
                    box.space[space]:insert({ id, bucket, kind })
                    require('fiber').sleep(math.random() * 0.005)
                    box.space[space]:insert({ id + 1, bucket, kind })
                    return true
                end)
                if has_crud then
                    require('crud').init_storage({ async = false })
                end
            end, HAS_CRUD)
        end
    end
end

-- Runs on a router. Each kind of call inserts two rows, and counts them by its name.
local function start_calls(first_id, pinned, has_crud)
    local fiber, router, opts = require('fiber'), vshard.router, { timeout = 30 }
    local load = { rows = {}, failures = {}, fibers = {}, last = first_id }
    local function any_bucket()
        return math.random(router.bucket_count())
    end
    local kinds = {
        routed = function(id)
            local bucket = any_bucket()
            return router.callrw(bucket, 'two_steps', { 'kv', id, bucket, 'routed' }, opts)
        end,
        async = function(id)
            local bucket = pinned[math.random(2)]
            local args = { 'kv', id, bucket, 'async' }
            local future, err =
                router.callrw(bucket, 'two_steps', args, { is_async = true, timeout = 30 })
            if not future then
                return nil, err
            end
            return future:wait_result(30)
        end,
        direct = function(id)
            local args = { 'local_steps', id, 0, 'direct' }
            return router.route(pinned[math.random(2)]):callrw('two_steps', args, opts)
        end,
        map = function(id)
            return router.map_callrw('two_steps', { 'local_steps', id, 0, 'map' }, opts)
        end,
    }
    if has_crud then
        local crud = require('crud')
        function kinds.crud(id)
            local ok, err = crud.insert('kv', { id, pinned[1], 'crud' }, opts)
            if not ok then
                return nil, err
            end
            return crud.insert('kv', { id + 1, pinned[2], 'crud' }, opts)
        end
        function kinds.crud_many(id)
            local rows = { { id, pinned[1], 'crud_many' }, { id + 1, pinned[2], 'crud_many' } }
            return crud.insert_many('kv', rows, opts)
        end
    end
    for kind, make_call in pairs(kinds) do
        load.rows[kind] = 0
        for _ = 1, kind == 'routed' and 4 or 1 do
            local worker = fiber.new(function()
                while not load.is_over do
                    load.last = load.last + 2
                    local ok, err = make_call(load.last)
                    if ok and err == nil then
                        load.rows[kind] = load.rows[kind] + 2
                    elseif #load.failures < 5 then
                        table.insert(load.failures, kind .. ': ' .. tostring(err and err[1] or err))
                    end
                    fiber.sleep(0.002)
                end
            end)
            worker:set_joinable(true)
            table.insert(load.fibers, worker)
        end
    end
    app.load = load
end

local function stop_calls()
    app.load.is_over = true
    for _, worker in ipairs(app.load.fibers) do
        assert(worker:join())
    end
    return app.load.rows, app.load.failures
end

local function generations(cluster)
    local sum = 0
    for _, replicaset in ipairs(cluster.replicasets) do
        sum = sum
            + transfers.master(replicaset):exec(function()
                return box.space._bucket:pairs():reduce(function(total, record)
                    return total + (record.opts and record.opts.generation or 0)
                end, 0)
            end)
    end
    return sum
end

t.test('no call fails or is cut short, and no row is lost', function()
    local cluster = Cluster.start({ config = { rebalancer_max_sending = 1 } })
    prepare_storages(cluster)
    cluster:add_router('second')
    for i, router in ipairs(cluster.routers) do
        probe.wait_discovery(router)
        router:exec(start_calls, i * 1e9, PINNED, HAS_CRUD)
    end
    for round = 0, SWITCHOVERS - 1 do
        if round % 10 == 0 then
            cluster.a.config.weight = round % 20 == 0 and 0.1 or 10
            cluster:apply(cluster.storages)
        end
        local replicaset = cluster.replicasets[round % 2 + 1]
        local old = transfers.master(replicaset)
        local ok, err = probe.call(cluster.router, 'switchover', replicaset.id, probe.PATIENT)
        t.ok(ok, err)
        t.ok(transfers.master(replicaset) ~= old)
        -- Every round is under calls, and they are served between two rounds.
        local function made()
            return cluster.second:exec(function()
                return app.load.rows.map
            end)
        end
        local before = made()
        t.wait('calls after the switchover', function()
            return made() > before
        end)
    end
    local moves = generations(cluster)
    local made = {}
    for _, router in ipairs(cluster.routers) do
        local rows, failures = router:exec(stop_calls)
        t.eq(failures, {})
        for kind, count in pairs(rows) do
            t.ok(count > 0, kind)
            made[kind] = (made[kind] or 0) + count
        end
    end
    t.ok(moves > 0, 'buckets moved meanwhile')
    cluster:apply(cluster.routers)
    t.wait('the rebalancing to end', function()
        return cluster.router:call('vshard.router.cluster_status').rebalancer.state == 'balanced'
    end)
    succession.wait_no_alerts(cluster)
    cluster:sync()

    local found = transfers.census(cluster)
    for _, replicaset in ipairs(cluster.replicasets) do
        local function contents()
            return { box.space.kv:select(), box.space.local_steps:select() }
        end
        local rows = replicaset[1]:exec(contents)
        t.eq(replicaset[2]:exec(contents), rows)
        for _, row in ipairs(rows[2]) do
            found[row[3]] = (found[row[3]] or 0) + 1
        end
    end
    made.map = made.map * #cluster.replicasets
    t.eq(found, made)
    print(('        %d switchovers, %d moves, rows: %s'):format(SWITCHOVERS, moves, t.show(made)))
end)
