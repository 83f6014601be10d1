-- Either kind of router follows the masters of the other kind of storage.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

local function follows_switches(kind)
    local cluster = Cluster.start({ replicasets = { 2 }, kind = kind })
    local router = cluster.router
    local function write_lands_on(master, id)
        -- Upstream's router gives up on a call long before its timeout, so it is asked again.
        t.wait('a write on ' .. master.name, function()
            return probe.call(router, 'callrw', 1, 'app.whoami', {}, { timeout = 5 }) == master.name
        end)
        t.eq(
            { probe.call(router, 'callrw', 1, 'app.insert', { id, 1, 'x' }, probe.PATIENT) },
            { true }
        )
        t.eq(probe.master(router, cluster.a), master.id)
        cluster:sync()
    end

    write_lands_on(cluster.a1, 1)
    cluster:switch(cluster.a2)
    write_lands_on(cluster.a2, 2)
    cluster:switch(cluster.a1)
    write_lands_on(cluster.a1, 3)
    cluster.a1:kill()
    cluster:set_writable(cluster.a2, true)
    write_lands_on(cluster.a2, 4)
    for id = 1, 4 do
        t.eq(cluster.a2:call('app.get', id), 'x')
    end
end

t.test("our router follows master switches on upstream's storages", function()
    follows_switches({ a1 = 'upstream', a2 = 'upstream' })
end)

t.test("upstream's router follows master switches on our storages", function()
    follows_switches({ router = 'upstream' })
end)
