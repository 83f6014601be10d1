-- What runs on the nodes of a chaos run. These functions travel as bytecode, and have no upvalues.

local workload = {}

-- `life` is unique to this process and `disk` to its files.
function workload.install_storage(replicaset, life, disk)
    local clock, ffi, fiber = require('clock'), require('ffi'), require('fiber')
    local executions = 0

    -- Each execution makes a row of its own. A write that ran twice therefore shows as two rows,
    -- and the tail of a former master's log never conflicts with what its heir wrote.
    function app.record(write, bucket, delay)
        if delay > 0 then
            fiber.sleep(delay)
        end
        local opts, at = box.space._bucket:get(bucket)[4], clock.monotonic()
        executions = executions + 1
        box.space.kv:insert({ life * 1e8 + executions, bucket, write })
        return {
            replicaset = replicaset,
            generation = type(opts) == 'table' and opts.generation or 0,
            at = at,
            disk = disk,
            lsn = box.info.lsn,
        }
    end

    function app.owned()
        local ids = {}
        for _, record in box.space._bucket.index.status:pairs('active') do
            table.insert(ids, record.id)
        end
        return ids
    end

    -- `app.trap` stops the whole process in one of its next changes of `_bucket`.
    ffi.cdef('int raise(int);')
    local function stop()
        ffi.C.raise(require('popen').signal.SIGSTOP)
    end
    app.sent, app.started = 0, 0
    function app.on_bucket(_, new)
        local status, trap = new and new.status, app.trap
        if not box.info.ro then
            app.started = app.started + (status == 'sending' and 1 or 0)
            app.sent = app.sent + (status == 'sent' and 1 or 0)
        end
        if trap then
            trap.changes = trap.changes - 1
            if trap.changes == 0 and trap.is_after_commit then
                box.on_commit(stop)
            elseif trap.changes == 0 then
                stop()
            end
        end
    end
end

-- Starts writers, and a reader that maps. Their history is in `app.load`.
function workload.start_router(first_write, seed)
    local fiber = require('fiber')
    local count = vshard.router.bucket_count()
    local load = { writes = {}, maps = 0, violations = {}, fibers = {} }
    app.load = load
    math.randomseed(seed)

    local function write()
        local entry = { id = first_write + #load.writes, bucket = math.random(count) }
        table.insert(load.writes, entry)
        local args = { entry.id, entry.bucket, math.random(10) == 1 and 0.02 or 0 }
        local options = { timeout = math.random(4) == 1 and 2 or 0.3 }
        local receipt, err = vshard.router.callrw(entry.bucket, 'app.record', args, options)
        entry.receipt = receipt
        entry.error = not receipt and (err.type == 'ShardingError' and err.name or 'other') or nil
    end

    local function map()
        local results = vshard.router.map_callrw('app.owned', {}, { timeout = 0.5 })
        local seen, distinct, total = {}, 0, 0
        for _, result in pairs(results or {}) do
            for _, id in ipairs(result[1]) do
                distinct, total, seen[id] = distinct + (seen[id] and 0 or 1), total + 1, true
            end
        end
        load.maps = load.maps + (results and 1 or 0)
        if results and (total ~= count or distinct ~= count) then
            local text = 'map_callrw saw %d buckets, %d of them distinct'
            table.insert(load.violations, text:format(total, distinct))
        end
    end

    local function watch_alerts()
        local grave = { DOUBLED_BUCKETS = true, LOST_BUCKETS = true, BACKGROUND_TASK_FAILED = true }
        for _, alert in ipairs(vshard.router.info().alerts) do
            if grave[alert[1]] then
                table.insert(load.violations, 'a router raised the alert: ' .. alert[2])
            end
        end
    end

    local function keep(job, pause)
        local worker = fiber.new(function()
            while not load.is_over do
                job()
                fiber.sleep(pause)
            end
        end)
        worker:set_joinable(true)
        table.insert(load.fibers, worker)
    end
    for _ = 1, 6 do
        keep(write, 0.03)
    end
    keep(map, 0.5)
    keep(watch_alerts, 0.5)
end

function workload.stop_router()
    app.load.is_over = true
    for _, worker in ipairs(app.load.fibers) do
        assert(worker:join())
    end
    return app.load.writes, app.load.maps, app.load.violations
end

-- All that a storage holds.
function workload.dump()
    local buckets, rows = {}, {}
    for _, record in box.space._bucket:pairs() do
        table.insert(buckets, { id = record.id, status = record.status })
    end
    for _, row in box.space.kv:pairs() do
        table.insert(rows, { row.id, row.bucket_id, row.value })
    end
    return { buckets = buckets, rows = rows }
end

return workload
