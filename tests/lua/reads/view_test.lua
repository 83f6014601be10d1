-- `map_callro` with `during_moves`.

local probe = require('harness.probe')
local stage = require('reads.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local ROWS = 30 * 5

local function start(options)
    local cluster = stage.start(options)
    transfers.fill_all(cluster, 5)
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            -- With `is_held` it stops halfway, until `app.is_let_go` is set.
            function app.count_visible(is_held)
                local count = 0
                for bucket = 30, 1, -1 do
                    while is_held and bucket == 10 and not app.is_let_go do
                        app.is_held = true
                        require('fiber').sleep(0.005)
                    end
                    if vshard.storage.is_visible(bucket) then
                        count = count + box.space.kv.index.bucket_id:count(bucket)
                    end
                end
                return count
            end
        end)
    end
    return cluster
end

local function total(cluster, options, is_held)
    options.timeout = 30
    local counts, err =
        probe.call(cluster.router, 'map_callro', 'app.count_visible', { is_held }, options)
    t.eq(err, nil)
    return counts[cluster.a.id][1] + counts[cluster.b.id][1]
end

t.test('it waits for no transfer, and sees each row once at each of its steps', function()
    local cluster = start()
    for _, step in ipairs({ 'transfer_open', 'transfer_seal', 'transfer_activate' }) do
        local finish = transfers.pause(cluster, { [step] = true })
        cluster:sync()
        t.eq(total(cluster, { during_moves = true }), ROWS, step)
        t.eq(total(cluster, { during_moves = true, prefer_replica = true }), ROWS, step)
        t.ok(finish())
        transfers.must_send(cluster.b1, 1, cluster.a)
        transfers.wait_one_owner(cluster, 1, 5)
    end
    t.eq(total(cluster, {}), ROWS, 'the same function serves a plain call')
end)

t.test('a bucket leaves while the function runs, and its rows stay until the end', function()
    local cluster = start({ replicasets = { 1, 1 } })
    local counted = probe.background(function()
        return total(cluster, { during_moves = true }, true)
    end)
    for _, node in ipairs(cluster.storages) do
        t.wait('the function on ' .. node.name, function()
            return node:exec(function()
                return app.is_held
            end)
        end)
    end
    transfers.must_send(cluster.a1, 1, cluster.b)
    t.eq(probe.call(cluster.router, 'map_callrw', 'app.count', {}, { timeout = 0.3 }), nil)
    t.eq(transfers.holding(cluster.a1, 1), { 'sent', 5 })
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            app.is_let_go = true
        end)
    end
    t.eq(counted(), ROWS)
    transfers.wait_one_owner(cluster, 1, 5)
end)

t.test("a function's error comes back with its replicaset", function()
    local options = { during_moves = true, timeout = 30 }
    local cluster = start({ replicasets = { 1 } })
    local result, err, id =
        cluster.router:call('vshard.router.map_callro', 'error', { 'no' }, options)
    t.eq({ result, id }, { nil, cluster.a.id })
    t.contains(err.message, 'no')
end)

t.test('a call that writes, or names its buckets, refuses the option', function()
    local router = start({ replicasets = { 1 } }).router
    for method, ids in pairs({ map_callrw = box.NULL, map_callro = { 1 } }) do
        local options = { during_moves = true, bucket_ids = ids }
        local result, err = probe.call(router, method, 'app.count', {}, options)
        t.eq(result, nil)
        t.contains(err.message, 'during_moves')
    end
end)

t.test('beside a storage without views, it is a plain call', function()
    local cluster = start({ replicasets = { 1, 1 }, kind = { b1 = 'previous' } })
    local options = { during_moves = true, timeout = 30 }
    local counts = t.ok(probe.call(cluster.router, 'map_callro', 'app.count', {}, options))
    t.eq(counts[cluster.a.id][1][1] + counts[cluster.b.id][1][1], ROWS)
end)
