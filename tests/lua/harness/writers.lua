-- Mixed writes to one bucket, and the model that says what it must hold afterwards. A storage
-- loads this module for its functions, and a router for its writers.

local clock = require('clock')
local fiber = require('fiber')

local writers = {}

local BUCKET, WRITERS = 1, 20

-- On a storage: the space `items`, whose `tag` is unique.
function writers.create_space(engine)
    local space = box.schema.space.create('items', { engine = engine })
    space:create_index('pk')
    space:create_index('bucket_id', { parts = { 2, 'unsigned' }, unique = false })
    space:create_index('tag', { parts = { 3, 'integer' } })
end

function writers.fill(count)
    for first = 1, count, 1000 do
        box.atomic(function()
            for id = first, math.min(first + 999, count) do
                box.space.items:insert({ id, BUCKET, id, 0 })
            end
        end)
    end
end

local function write(kind, id, other)
    local items = box.space.items
    if kind == 'insert' then
        items:insert({ id, BUCKET, id, 0 })
    elseif kind == 'update' then
        items:update(id, { { '+', 4, 1 } })
    elseif kind == 'upsert' then
        items:upsert({ id, BUCKET, id, 0 }, { { '+', 4, 1 } })
    elseif kind == 'delete' then
        items:delete(id)
    elseif kind == 'swap' then
        local mine, theirs = items:get(id)[3], items:get(other)[3]
        items:update(id, { { '=', 3, -id } })
        items:update(other, { { '=', 3, mine } })
        items:update(id, { { '=', 3, theirs } })
    else
        items:update(id, { { '+', 4, 1000 } })
        items:delete(other)
    end
end

-- A conflict with a neighbour's transaction is the application's own affair.
function writers.write(kind, id, other)
    while true do
        box.begin()
        local ok, err = pcall(function()
            write(kind, id, other)
            return kind == 'undo' and box.rollback() or kind ~= 'undo' and box.commit()
        end)
        box.rollback()
        if ok then
            return true
        end
        assert(type(err) == 'cdata' and err.code == box.error.TRANSACTION_CONFLICT, tostring(err))
    end
end

local function add_row(sum, id, tag, count)
    return (sum + (id * 31 + tag * 17 + count * 7 + id % 97 * (tag % 89 + count)) % 1e9) % 1e12
end

-- On a storage: the number of the bucket's rows, and a checksum.
function writers.digest()
    local rows, sum = 0, 0
    for _, row in box.space.items:pairs() do
        rows, sum = rows + 1, add_row(sum, row[1], row[3], row[4])
        if rows % 10000 == 0 then
            fiber.yield()
        end
    end
    return { rows, sum }
end

-- Each writer has ids of its own, and never uses a deleted one again.
local function choose(model, number)
    local function own()
        local id
        repeat
            id = math.random(0, math.floor(model.filled / WRITERS) - 1) * WRITERS + number
        until model.tags[id]
        return id
    end
    local kinds = { 'insert', 'update', 'upsert', 'delete', 'swap', 'undo' }
    local kind, id, other = kinds[math.random(#kinds)], own(), own()
    if kind == 'insert' or kind == 'upsert' and math.random(2) == 1 then
        model.last = model.last + 1
        id = model.last
    elseif kind == 'delete' and model.deleted > model.filled / 4 or id == other then
        kind = 'update'
    end
    return kind, id, other
end

local function note(model, kind, id, other)
    local tags, counts = model.tags, model.counts
    if kind == 'delete' then
        tags[id], model.deleted = false, model.deleted + 1
    elseif kind == 'swap' then
        tags[id], tags[other] = tags[other], tags[id]
    elseif kind ~= 'undo' then
        tags[id], counts[id] = tags[id] or id, tags[id] and counts[id] + 1 or 0
    end
end

-- On a router: writes at that rate until `stop`.
function writers.start(filled, rate, timeout)
    local model = { tags = {}, counts = {}, filled = filled, last = filled, deleted = 0 }
    local run = { model = model, fibers = {}, failures = {}, done = 0, slowest = 0 }
    for id = 1, filled do
        model.tags[id], model.counts[id] = id, 0
    end
    run.started_at, writers.run = clock.monotonic(), run
    for number = 1, WRITERS do
        run.fibers[number] = fiber.new(function()
            local due_at = run.started_at + number / rate
            while not run.is_over do
                fiber.sleep(math.max(due_at - clock.monotonic(), 0))
                local args, began = { choose(model, number) }, clock.monotonic()
                local ok, err =
                    vshard.router.callrw(BUCKET, 'writers.write', args, { timeout = timeout })
                if ok then
                    note(model, unpack(args))
                else
                    table.insert(run.failures, tostring(err))
                end
                run.done, run.slowest =
                    run.done + 1, math.max(run.slowest, clock.monotonic() - began)
                due_at = due_at + WRITERS / rate
            end
        end)
        run.fibers[number]:set_joinable(true)
    end
end

function writers.stop()
    local run, rows, sum = writers.run, 0, 0
    run.is_over = true
    for _, writer in ipairs(run.fibers) do
        assert(writer:join())
    end
    local rate = run.done / (clock.monotonic() - run.started_at)
    for id, tag in pairs(run.model.tags) do
        if tag then
            rows, sum = rows + 1, add_row(sum, id, tag, run.model.counts[id])
        end
    end
    return { digest = { rows, sum }, failures = run.failures, rate = rate, slowest = run.slowest }
end

return writers
