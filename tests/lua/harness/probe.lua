-- Questions that tests put to a running cluster, through its public functions.

local clock = require('clock')
local fiber = require('fiber')
local t = require('harness.test')

local probe = {}

-- A timeout for calls that must succeed, however busy the machine is.
probe.PATIENT = { timeout = 30 }

-- The longest `failover_interval` that the master search obeys.
probe.SLOWEST_RECHECK = 5

-- Repeats `round(i)`, which changes something and waits until a router with the slowest rechecks
-- has noticed. Had it to wait for a recheck each time, the rounds would take twice what is allowed.
function probe.sooner_than_rechecks(round)
    local deadline = clock.monotonic() + 2.5 * probe.SLOWEST_RECHECK
    for i = 1, 6 do
        round(i)
        t.ok(clock.monotonic() < deadline, 'only the periodic recheck noticed')
    end
end

-- Runs `fn` beside the test. The function that is returned waits for it and gives its results.
function probe.background(fn)
    local worker = fiber.new(fn)
    worker:set_joinable(true)
    fiber.yield()
    return function()
        local ok, result, detail = worker:join()
        if not ok then
            error(result, 0)
        end
        return result, detail
    end
end

-- The text of a router's alert, or nil.
function probe.alert(router, name)
    for _, alert in ipairs(router:call('vshard.router.info').alerts) do
        if alert[1] == name then
            return alert[2]
        end
    end
end

function probe.wait_alert(router, name)
    return t.wait('the alert ' .. name, function()
        return probe.alert(router, name)
    end)
end

function probe.wait_no_alert(router, name)
    t.wait('the alert ' .. name .. ' to go', function()
        return probe.alert(router, name) == nil
    end)
end

-- The id of the instance that a router takes for a replicaset's master, or nil.
function probe.master(router, replicaset)
    return router:exec(function(id)
        local master = vshard.router.routeall()[id].master
        return master and master.id
    end, replicaset.id)
end

function probe.wait_master(router, node)
    t.wait(router.name .. ' to follow ' .. node.name, function()
        return probe.master(router, node.replicaset) == node.id
    end)
end

function probe.wait_no_master(router, replicaset)
    t.wait(router.name .. ' to give its master up', function()
        return probe.master(router, replicaset) == nil
    end)
end

function probe.wait_discovery(router)
    t.wait(router.name .. ' to know every bucket', function()
        return router:call('vshard.router.info').bucket.unknown == 0
    end)
end

-- One of the active buckets of a storage.
function probe.bucket(node)
    return node:exec(function()
        return box.space._bucket.index.status:min('active').id
    end)
end

-- Makes a call through a router's `method`. An error comes back as a plain table.
function probe.call(router, method, ...)
    return router:exec(function(name, ...)
        local result, err = vshard.router[name](...)
        if type(err) == 'cdata' then
            err = err:unpack()
        end
        return result, err
    end, method, ...)
end

-- The name of the node that serves a write to the bucket.
function probe.writer(router, bucket_id)
    return t.ok(probe.call(router, 'callrw', bucket_id, 'app.whoami', {}, probe.PATIENT))
end

-- The error of a write that must fail.
function probe.write_error(router, bucket_id, timeout)
    local options = { timeout = timeout or 0.2 }
    local result, err = probe.call(router, 'callrw', bucket_id, 'app.whoami', {}, options)
    t.eq(result, nil)
    return t.ok(err)
end

-- The names of the running storages that have a rebalancer service.
function probe.rebalancers(cluster)
    local names = {}
    for _, node in ipairs(cluster.storages) do
        if
            node:is_running()
            and node:call('vshard.storage.info', { with_services = true }).services.rebalancer
        then
            table.insert(names, node.name)
        end
    end
    return names
end

return probe
