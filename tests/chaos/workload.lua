-- What runs on the nodes of a chaos run. These functions travel as bytecode, and have no upvalues.

local workload = {}

-- In the space `purse` each bucket has an account, whose id is the bucket's, and coins. A write
-- takes a coin out of the account or puts one back, so together they are always worth this.
workload.BUCKET_SUM = 1000000

function workload.open_accounts(engine, sum)
    app.create_space('purse', engine)
    for _, bucket in ipairs(app.owned()) do
        box.space.purse:insert({ bucket, bucket, sum })
    end
end

-- `life` is unique to this process and `disk` to its files.
function workload.install_storage(replicaset, life, disk)
    local clock, ffi, fiber = require('clock'), require('ffi'), require('fiber')
    local executions = 0

    -- Changes of an account commute, and a router hands each coin in once. So the sum holds even
    -- where a former master's log arrives late.
    local function pay(key, bucket, coin)
        local purse = box.space.purse
        local handed_in = coin and purse:get(coin)
        if handed_in then
            purse:delete(coin)
            purse:update(bucket, { { '+', 3, handed_in[3] } })
            return nil
        end
        local worth = key % 97 + 1
        purse:update(bucket, { { '-', 3, worth } })
        return purse:insert({ key, bucket, worth })[1]
    end

    -- Each execution makes a row of its own. A write that ran twice therefore shows as two rows,
    -- and the tail of a former master's log never conflicts with what its heir wrote.
    local function execute(atomic, write, bucket, delay, coin)
        if delay > 0 then
            fiber.sleep(delay)
        end
        local opts, at = box.space._bucket:get(bucket)[4], clock.monotonic()
        executions = executions + 1
        local key = life * 1e8 + executions
        local new_coin = atomic(function()
            box.space.kv:insert({ key, bucket, write })
            return pay(key, bucket, coin)
        end)
        return {
            coin = new_coin,
            replicaset = replicaset,
            generation = type(opts) == 'table' and opts.generation or 0,
            at = at,
            disk = disk,
            lsn = box.info.lsn,
        }
    end

    function app.record(...)
        return execute(box.atomic, ...)
    end

    app.record_as_one = vshard.storage.transactional
        and vshard.storage.transactional(function(write, bucket, _, coin)
            return execute(function(job)
                return job()
            end, write, bucket, 0, coin)
        end)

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

-- Starts writers, and a reader that maps. Their history is in `app.load`. With `may_retry`, half
-- of the writes have `retry`.
function workload.start_router(first_write, seed, may_retry)
    local fiber = require('fiber')
    local count = vshard.router.bucket_count()
    local load = { writes = {}, maps = 0, violations = {}, fibers = {} }
    app.load = load
    math.randomseed(seed)

    local coins = {}
    local function write()
        local entry = { id = first_write + #load.writes, bucket = math.random(count) }
        table.insert(load.writes, entry)
        local coin = coins[1] and math.random(3) == 1 and table.remove(coins, math.random(#coins))
        entry.bucket = coin and coin.bucket or entry.bucket
        local args =
            { entry.id, entry.bucket, math.random(10) == 1 and 0.02 or 0, coin and coin.id or nil }
        local options = { timeout = math.random(4) == 1 and 2 or 0.3 }
        options.retry = may_retry and math.random(2) == 1
        local func = options.retry and math.random(2) == 1 and 'app.record_as_one' or 'app.record'
        local receipt, err = vshard.router.callrw(entry.bucket, func, args, options)
        entry.receipt = receipt
        if receipt and receipt.coin then
            table.insert(coins, { id = receipt.coin, bucket = entry.bucket })
        end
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
    -- On a busy machine, the scans can outlast the second that a fiber may go without yielding.
    local fiber = require('fiber')
    if fiber.set_slice then
        fiber.set_slice(60)
    end
    local function rows_of(space)
        local rows = {}
        for _, row in space:pairs() do
            table.insert(rows, row:totable())
        end
        return rows
    end
    local buckets = {}
    for _, record in box.space._bucket:pairs() do
        table.insert(buckets, { id = record.id, status = record.status })
    end
    return { buckets = buckets, rows = rows_of(box.space.kv), purse = rows_of(box.space.purse) }
end

return workload
