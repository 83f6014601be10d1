-- Rows, load and checks for tests that move buckets.

local probe = require('harness.probe')
local t = require('harness.test')

local transfers = {}

function transfers.master(replicaset)
    for _, node in ipairs(replicaset) do
        if node:is_running() and node:call('vshard.storage._call', 'info').is_master then
            return node
        end
    end
    error('replicaset ' .. replicaset.name .. ' has no master')
end

-- Gives a bucket the rows `bucket * 1e6 + 1` to `+ count`.
function transfers.fill(node, bucket, count, value)
    node:exec(function(id, rows, filler)
        for first = 1, rows, 1000 do
            box.atomic(function()
                for i = first, math.min(first + 999, rows) do
                    box.space.kv:replace({ id * 1e6 + i, id, filler })
                end
            end)
        end
    end, bucket, count, value or 'row')
end

function transfers.fill_all(cluster, count)
    for _, replicaset in ipairs(cluster.replicasets) do
        local master = transfers.master(replicaset)
        for _, bucket in ipairs(master:call('vshard.storage.buckets_discovery')) do
            transfers.fill(master, bucket, count)
        end
    end
    cluster:sync()
end

-- The status of a bucket on a node, or 'absent', and its rows there.
function transfers.holding(node, bucket)
    return node:exec(function(id)
        local record, self = box.space._bucket:get(id), require('fiber').self()
        if self.set_max_slice then
            self:set_max_slice(100)
        end
        return { record and record.status or 'absent', box.space.kv.index.bucket_id:count(id) }
    end, bucket)
end

function transfers.wait_holding(node, bucket, status, rows)
    t.wait(('bucket %d to be %s on %s'):format(bucket, status, node.name), function()
        node:call('vshard.storage.recovery_wakeup')
        node:call('vshard.storage.garbage_collector_wakeup')
        t.eq(transfers.holding(node, bucket), { status, rows })
        return true
    end)
end

-- Waits until one replicaset has the bucket and all its rows, on each running instance, and the
-- others have nothing of it. Returns that replicaset's name.
function transfers.wait_one_owner(cluster, bucket, rows)
    return t.wait('bucket ' .. bucket .. ' to have one owner', function()
        local owners = {}
        for _, replicaset in ipairs(cluster.replicasets) do
            local master = transfers.master(replicaset)
            master:call('vshard.storage.recovery_wakeup')
            master:call('vshard.storage.garbage_collector_wakeup')
            local is_owner = transfers.holding(master, bucket)[1] == 'active'
            for _, node in ipairs(replicaset) do
                if node:is_running() then
                    local expected = is_owner and { 'active', rows } or { 'absent', 0 }
                    t.eq(transfers.holding(node, bucket), expected, node.name)
                end
            end
            owners[#owners + 1] = is_owner and replicaset.name or nil
        end
        t.eq(#owners, 1, owners)
        return owners[1]
    end)
end

-- Until the rebalancer has found balance after the bootstrap, it evens out what is sent by hand.
function transfers.wait_rebalancer(node)
    t.wait('the rebalancer to rest', function()
        local services = node:call('vshard.storage.info', { with_services = true }).services
        return services.rebalancer.activity == 'idling'
    end)
end

-- Waits until each replicaset has that many buckets, all of them settled.
function transfers.wait_counts(cluster, counts)
    t.wait('the counts ' .. t.show(counts), function()
        for name, count in pairs(counts) do
            local master = transfers.master(cluster[name])
            local info = master:call('vshard.storage.info').bucket
            t.eq({ info.active, info.total }, { count, count }, name)
            t.eq(master:call('vshard.storage.rebalancing_is_in_progress'), false, name)
        end
        return true
    end, 60)
end

function transfers.send(node, bucket, replicaset, opts)
    local sent, err = node:call('vshard.storage.bucket_send', bucket, replicaset.id, opts)
    return sent, err
end

-- Checks that a call returned nil and an error, whose name or message has that text.
function transfers.refused(text, result, err)
    t.eq(result, nil)
    t.contains(('%s: %s'):format(t.ok(err).name, err.message), text)
end

-- Sends a bucket, trying again while the cluster is not ready for that.
function transfers.must_send(node, bucket, replicaset)
    t.wait('bucket ' .. bucket .. ' to leave', function()
        return transfers.send(node, bucket, replicaset, probe.PATIENT)
    end)
end

-- Starts inserting through the router. The function that is returned stops that, and checks that
-- no write failed and that each row is on its bucket's owner and nowhere else.
function transfers.start_writes(cluster)
    cluster.router:exec(function()
        local fiber = require('fiber')
        local writes = { last = 0, failures = {}, fibers = {} }
        app.writes = writes
        for i = 1, 4 do
            writes.fibers[i] = fiber.new(function()
                while not writes.is_over do
                    writes.last = writes.last + 1
                    local id = writes.last
                    local bucket = id % vshard.router.bucket_count() + 1
                    local args = { id, bucket, 'written' }
                    local ok, err =
                        vshard.router.callrw(bucket, 'app.insert', args, { timeout = 30 })
                    writes.failures[#writes.failures + 1] = not ok and tostring(err) or nil
                    fiber.sleep(0.001)
                end
            end)
            writes.fibers[i]:set_joinable(true)
        end
    end)
    return function()
        local written, failures = cluster.router:exec(function()
            app.writes.is_over = true
            for _, writer in ipairs(app.writes.fibers) do
                assert(writer:join())
            end
            return app.writes.last, app.writes.failures
        end)
        t.eq(failures, {})
        t.ok(written > 0)
        t.eq(transfers.census(cluster).written, written)
    end
end

-- Rows by their value. It fails on a row that is doubled, or is not on its bucket's owner.
function transfers.census(cluster)
    local seen, counts = {}, {}
    for _, replicaset in ipairs(cluster.replicasets) do
        for _, row in
            ipairs(transfers.master(replicaset):exec(function()
                local rows = {}
                for _, row in box.space.kv:pairs() do
                    local owner = box.space._bucket:get(row.bucket_id)
                    assert(owner and (owner.status == 'active' or owner.status == 'pinned'), row.id)
                    table.insert(rows, { row.id, row.value })
                end
                return rows
            end))
        do
            t.eq(seen[row[1]], nil, row)
            seen[row[1]], counts[row[2]] = true, (counts[row[2]] or 0) + 1
        end
    end
    return counts
end

-- Makes a node pause in the first transaction that gives the bucket that status, or with 'rows'
-- stores some of its rows: 'before' the commit, or 'after' it. It stops its whole process, so
-- nothing else happens there until the test kills or thaws it.
function transfers.trap(node, bucket, status, moment)
    node:exec(function(id, wanted, when)
        local ffi = require('ffi')
        pcall(ffi.cdef, 'int raise(int);')
        local is_armed = true
        local function spring()
            if is_armed then
                is_armed = false
                local function stop()
                    ffi.C.raise(require('popen').signal.SIGSTOP)
                end
                if when == 'before' then
                    stop()
                else
                    box.on_commit(stop)
                end
            end
        end
        if wanted == 'rows' then
            box.space.kv:on_replace(function(_, new)
                return new and new.bucket_id == id and spring() or nil
            end)
        else
            box.space._bucket:on_replace(function(old, new)
                local is_it = (new or old).id == id and (new and new.status or 'absent') == wanted
                return is_it and spring() or nil
            end)
        end
    end, bucket, status, moment)
end

function transfers.wait_trapped(node)
    t.wait(node.name .. ' to reach its trap', function()
        local file = assert(io.open(('/proc/%d/stat'):format(node.pid)))
        local stat = file:read('*a')
        file:close()
        return stat:match('%) (%a)') == 'T'
    end)
end

-- Starts sending bucket 1 from a1 to b, and returns once b1 holds back the first of the named
-- commands. The function that is returned lets the transfer go on, and gives its results.
function transfers.pause(cluster, commands)
    cluster.b1:exec(function(is_held)
        local serve = vshard.storage._call
        app.is_waiting, app.is_open = false, false
        function vshard.storage._call(name, ...)
            if is_held[name] then
                app.is_waiting, vshard.storage._call = true, serve
                while not app.is_open do
                    require('fiber').sleep(0.005)
                end
            end
            return serve(name, ...)
        end
    end, commands)
    local sent = probe.background(function()
        return transfers.send(cluster.a1, 1, cluster.b)
    end)
    t.wait('the copy', function()
        return cluster.b1:exec(function()
            return app.is_waiting
        end)
    end)
    return function()
        cluster.b1:exec(function()
            app.is_open = true
        end)
        return sent()
    end
end

-- Stops a replica's replication. The function that is returned resumes it.
function transfers.cut_off(node)
    local sources = node:exec(function()
        local sources = box.cfg.replication
        box.cfg({ replication = {} })
        return sources
    end)
    return function()
        node:call('box.cfg', { replication = sources })
    end
end

-- What a storage's alerts and services say is wrong, as one text.
function transfers.complaints(node)
    local info = node:call('vshard.storage.info', { with_services = true })
    return t.show({ info.alerts, info.services })
end

function transfers.wait_complaint(node, text)
    t.wait(node.name .. ' to say ' .. text, function()
        t.contains(transfers.complaints(node), text)
        return true
    end)
end

return transfers
