-- Where the rebalancer's service really runs, across reconfigurations and master switches.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

-- Gives every storage the mode and the `rebalancer` flags, which are keyed by name.
local function configure(cluster, mode, flags)
    cluster.config.rebalancer_mode = mode
    for _, group in ipairs({ cluster.replicasets, cluster.storages }) do
        for _, member in ipairs(group) do
            member.config.rebalancer = flags[member.name]
        end
    end
    cluster:apply()
end

-- The other replicasets learn of a fixed master only from their own configs.
local function switch(cluster, master)
    cluster:switch(master)
    if master.config.master then
        cluster:apply()
    end
end

local function runs_on(cluster, name)
    t.wait('the rebalancer to run on ' .. (name or 'no instance'), function()
        t.eq(probe.rebalancers(cluster), { name })
        return true
    end)
end

-- Steps that have the same outcome with either kind of master. Each differs from the one before
-- it, so no step passes on what the last one left.
local function walk(cluster)
    runs_on(cluster, 'a1')
    switch(cluster, cluster.a2)
    runs_on(cluster, 'a2')

    configure(cluster, 'auto', { a2 = false })
    runs_on(cluster, 'b1')
    switch(cluster, cluster.b2)
    runs_on(cluster, 'b2')
    switch(cluster, cluster.a1)
    runs_on(cluster, 'a1')
    switch(cluster, cluster.a2)
    runs_on(cluster, 'b2')

    configure(cluster, 'auto', { a = false, b2 = false })
    runs_on(cluster, nil)
    configure(cluster, 'auto', { b1 = true })
    runs_on(cluster, 'b1')
    configure(cluster, 'manual', {})
    runs_on(cluster, nil)

    configure(cluster, 'manual', { b = true })
    runs_on(cluster, 'b2')
    switch(cluster, cluster.b1)
    runs_on(cluster, 'b1')
    configure(cluster, 'manual', { b = true, b1 = false })
    runs_on(cluster, nil)

    configure(cluster, 'manual', { a2 = true })
    runs_on(cluster, 'a2')
    switch(cluster, cluster.a1)
    t.eq(probe.rebalancers(cluster), { 'a2' })
    configure(cluster, 'off', { a2 = true })
    runs_on(cluster, nil)
    configure(cluster, nil, {})
    runs_on(cluster, 'a1')
end

t.test('with fixed masters the rebalancer runs exactly where the rules say', function()
    walk(Cluster.start({ master = 'fixed' }))
end)

t.test('with auto masters the rebalancer runs exactly where the rules say', function()
    local cluster = Cluster.start()
    walk(cluster)

    cluster.a1:kill()
    cluster:set_writable(cluster.a2, true)
    runs_on(cluster, 'a2')
    cluster:start_storage(cluster.a1)
    t.eq(probe.rebalancers(cluster), { 'a2' })
end)

t.test("the service reports each replicaset's ideal count, from a replica too", function()
    local cluster = Cluster.start({ replicasets = { 2, 1 } })
    local function reports(node, a, b)
        t.wait('the ideal counts on ' .. node.name, function()
            local info = node:call('vshard.storage.info', { with_services = true })
            t.eq(info.services.rebalancer.ideal, { [cluster.a.id] = a, [cluster.b.id] = b })
            return true
        end)
    end
    reports(cluster.a1, 15, 15)
    cluster.b.config.weight = 2
    configure(cluster, 'manual', { a2 = true })
    reports(cluster.a2, 10, 20)
end)

t.test("beside upstream's storages exactly one instance runs the rebalancer", function()
    for _, master in ipairs({ 'auto', 'fixed' }) do
        local cluster =
            Cluster.start({ master = master, kind = { a1 = 'upstream', b2 = 'upstream' } })
        runs_on(cluster, 'a1')
        switch(cluster, cluster.a2)
        runs_on(cluster, 'a2')
        configure(cluster, 'auto', { a = false })
        runs_on(cluster, 'b1')
        switch(cluster, cluster.b2)
        runs_on(cluster, 'b2')
        configure(cluster, 'manual', { b1 = true })
        runs_on(cluster, 'b1')
    end
end)
