-- Fibers that add to counters in `kv` and read them, and what the counters must then show. Counter
-- `n` is in bucket `n`. Storages and routers know this module as `counters`.

local clock = require('clock')
local fiber = require('fiber')
local vshard = require('vshard')

local counters = {}
rawset(_G, 'counters', counters)

function counters.get(id)
    local row = box.space.kv:get(id)
    return row and row[3] or 0
end

-- With no transaction of its own. It returns the new value.
function counters.add(id)
    box.space.kv:upsert({ id, id, 1 }, { { '+', 3, 1 } })
    return counters.get(id)
end

function counters.add_atomically(id)
    return box.atomic(counters.add, id)
end

if vshard.storage.transactional then
    counters.add_transactionally = vshard.storage.transactional(counters.add)
end

-- By kind: a write and a read. Each returns a result, or `nil, err`.
local KINDS = {}

function KINDS.routed(id, how)
    return function()
        return vshard.router.callrw(id, how.func or 'counters.add', { id }, how.opts)
    end, function()
        local read = id % 2 == 0 and vshard.router.callbro or vshard.router.callre
        return read(id, 'counters.get', { id })
    end
end

function KINDS.crud(id, how)
    local crud, timeout = require('crud'), (how.opts or {}).timeout
    assert(crud.replace('kv', { id, id, 0 }, { timeout = 30 }))
    local turn = 0
    return function()
        local options = { bucket_id = id, timeout = timeout }
        local result, err = crud.update('kv', id, { { '+', 3, 1 } }, options)
        return result and result.rows[1][3], err
    end, function()
        turn = turn + 1
        if turn % 4 == 0 then
            return crud.select('kv', nil, { first = 5, balance = true })
        end
        return crud.get('kv', id, { bucket_id = id, balance = true, timeout = timeout })
    end
end

-- On a router: 20 writers, and with `has_readers` as many readers, until `stop`.
function counters.start(how)
    local run = { fibers = {}, failures = {}, counts = {}, slowest = 0, reads = 0 }
    counters.run = run
    local function repeatedly(step)
        local worker = fiber.new(function()
            while not run.is_over do
                local ok, err = pcall(step)
                if not ok then
                    table.insert(run.failures, tostring(err))
                end
                fiber.sleep(how.pause or 0.01)
            end
        end)
        worker:set_joinable(true)
        table.insert(run.fibers, worker)
    end
    for id = 1, 20 do
        local write, read = KINDS[how.kind or 'routed'](id, how)
        run.counts[id] = 0
        repeatedly(function()
            local began = clock.monotonic()
            local value, err = write()
            run.slowest = math.max(run.slowest, clock.monotonic() - began)
            if how.forgives and err and err.name == how.forgives then
                value, run.forgiven = run.counts[id] + 1, (run.forgiven or 0) + 1
            end
            run.counts[id] = run.counts[id] + (value and 1 or 0)
            assert(value == run.counts[id], err and tostring(err) or value)
        end)
        if how.has_readers then
            repeatedly(function()
                assert(read())
                run.reads = run.reads + 1
            end)
        end
    end
end

-- Waits until each writer has written again. Returns the slowest write since the last call.
function counters.await_writes()
    local run, deadline = counters.run, clock.monotonic() + 60
    for id, count in ipairs(table.copy(run.counts)) do
        while run.counts[id] < count + 2 and not run.failures[1] and clock.monotonic() < deadline do
            fiber.sleep(0.01)
        end
    end
    local slowest = run.slowest
    run.slowest = 0
    return slowest, run.failures[1]
end

-- Returns the first few failures, the counts of acknowledged writes, and the counters.
function counters.stop()
    local run, stored = counters.run, {}
    run.is_over = true
    for _, worker in ipairs(run.fibers) do
        assert(worker:join())
    end
    for id in ipairs(run.counts) do
        stored[id] = assert(vshard.router.callrw(id, 'counters.get', { id }, { timeout = 30 }))
    end
    local failures = { unpack(run.failures, 1, math.min(#run.failures, 5)) }
    return { failures = failures, counts = run.counts, stored = stored, forgiven = run.forgiven }
end

return counters
