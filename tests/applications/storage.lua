-- The applications' side of a storage, known there as `applications`.

local clock = require('clock')
local fiber = require('fiber')
local generator = require('applications.generator')
local interpreter = require('applications.interpreter')
local schema = require('applications.schema')

local storage = {}

local place = { sleep = fiber.sleep }
-- An unsharded space, where each transaction must begin with a write.
local ledger

-- `_bucket` cannot be read in a vinyl transaction, so a trigger keeps this copy of it.
local statuses, arrivals, received_at = {}, {}, {}
local status_changed = fiber.cond()

local function follow_buckets()
    for _, record in box.space._bucket:pairs() do
        statuses[record.id], arrivals[record.id] = record.status, 0
    end
    box.space._bucket:on_replace(function(old, new)
        local id = (new or old).id
        statuses[id] = new and new.status
        if new and not old then
            arrivals[id], received_at[id] = (arrivals[id] or 0) + 1, clock.monotonic()
        end
        -- A cascade may undo several changes, in any order.
        box.on_rollback(function()
            fiber.new(function()
                local record = box.space._bucket:get(id)
                statuses[id] = record and record.status
            end)
        end)
        status_changed:broadcast()
    end)
end

function storage.start(traits, parking)
    place.parking = parking
    schema.create({ engine = traits.engine, is_sync = traits.is_sync })
    if traits.needs_first_write then
        ledger = box.schema.space.create('ledger', { engine = traits.engine })
        ledger:create_index('pk')
    end
    assert(vshard.storage.bucket_pin(parking))
    follow_buckets()
end

storage.rows_of = schema.rows_of

function storage.all_rows()
    return schema.all_rows(place.parking)
end

local function begin()
    box.begin()
    if ledger then
        ledger:replace({ fiber.id() % 100 })
    end
end

-- Repeats `fn` while Tarantool aborts it.
local function insist(fn, ...)
    while true do
        local ok, err = pcall(fn, ...)
        if ok then
            return true
        elseif not interpreter.is_abort(err) then
            error(err, 0)
        end
        fiber.sleep(0.005)
    end
end

function storage.add_ballast(bucket, count)
    return insist(schema.add_ballast, bucket, count)
end

function storage.erase(application)
    return insist(schema.erase, application)
end

-- Returns { failed, errors, at }, or { is_aborted }, or { error } for what should never happen.
local function transact(transaction, may_commit)
    local ok, result = pcall(function()
        if transaction.is_bare then
            return interpreter.run(transaction, place)
        end
        begin()
        local trace = interpreter.run(transaction, place)
        if not may_commit() then
            box.error(box.error.TRANSACTION_CONFLICT)
        end
        (transaction.is_undone and box.rollback or box.commit)()
        return trace
    end)
    if ok then
        return { failed = result.failed, errors = result.errors, at = clock.monotonic() }
    end
    box.rollback()
    return interpreter.is_abort(result) and { is_aborted = true } or { error = tostring(result) }
end

local function always()
    return true
end

-- A routed call. The first one after a move also returns the rows that it found.
function storage.call(application, number, last_stay)
    local stay = ('%d %d'):format(place.parking, arrivals[application.bucket])
    local reply = { stay = stay, parking = place.parking, outcomes = {} }
    reply.rows = stay ~= last_stay and schema.rows_of(application) or nil
    for i, transaction in ipairs(generator.call(application, number)) do
        reply.outcomes[i] = transact(transaction, always)
    end
    return reply
end

local HAS_ALL_ROWS = { active = true, readonly = true, sending = true, sent = true }

-- A transaction with no reference. A job goes on after its bucket has left, but not once the
-- collector has begun: no replay could know which rows it found then. Returns false at that point.
function storage.job(application, number)
    local function has_all_rows()
        return HAS_ALL_ROWS[statuses[application.bucket]]
    end
    local function run()
        if not has_all_rows() then
            return false
        end
        local outcome = transact(generator.call(application, number)[1], has_all_rows)
        outcome.may_be_late = statuses[application.bucket] ~= 'active'
        return { parking = place.parking, outcomes = { outcome } }
    end
    -- Some jobs are a client's calls, as crud's are, and some are the storage's own fibers.
    if application.number % 2 == 0 then
        return run()
    end
    local worker = fiber.new(run)
    worker:set_joinable(true)
    return select(2, assert(worker:join()))
end

function storage.status(bucket)
    vshard.storage.garbage_collector_wakeup()
    local record = box.space._bucket:get(bucket)
    return record and record.status or 'absent'
end

function storage.received_at(bucket)
    return received_at[bucket]
end

function storage.await_receiving(bucket, timeout)
    local deadline = fiber.clock() + timeout
    while statuses[bucket] ~= 'receiving' and fiber.clock() < deadline do
        status_changed:wait(deadline - fiber.clock())
    end
    return statuses[bucket] == 'receiving'
end

-- The late writes in an application's range, as lists of texts by label. A delete is `false`.
function storage.late_writes(application)
    local reports = {}
    for _, write in ipairs(vshard.storage.late_writes and vshard.storage.late_writes() or {}) do
        local id = write.row[1]
        if math.floor(id / schema.RANGE) == application.number then
            assert(write.bucket_id == application.bucket, 'a late write names another bucket')
            local label = schema.label(write.space, id)
            reports[label] = reports[label] or {}
            table.insert(reports[label], not write.is_deleted and schema.text(write.row))
        end
    end
    return reports
end

-- What an administrator may do at any moment. None of it changes the applications' rows.
local chores = {
    snapshot = function()
        pcall(box.snapshot)
        -- The second one lets Tarantool delete the logs from before the first.
        pcall(insist, box.space._schema.replace, box.space._schema, { 'chore', clock.monotonic() })
        local ok, err = pcall(box.snapshot)
        return ok
            or interpreter.is_abort(err)
            or err.code == box.error.CHECKPOINT_IN_PROGRESS
            or error(err)
    end,
    ['new or dropped index'] = function()
        local space = box.space.scratch
        if space.index.count then
            return space.index.count:drop()
        end
        space:create_index('count', { parts = { 'count' }, unique = false })
    end,
    ['change of a format'] = function()
        local format = table.deepcopy(schema.FORMAT)
        format[#format].is_nullable = not box.space.items:format()[#format].is_nullable
        schema.alter(function()
            box.space.items:format(format)
        end)
    end,
    ['new or dropped unsharded space'] = function()
        if box.space.unsharded then
            return box.space.unsharded:drop()
        end
        box.schema.space.create('unsharded')
    end,
    truncation = function()
        box.space.scratch:truncate()
    end,
}

local chore_lock = fiber.channel(1)

function storage.chore(name)
    chore_lock:put(true)
    local began_at = clock.monotonic()
    local ok, err = pcall(box.session.su, 'admin', insist, chores[name])
    chore_lock:get()
    return ok and began_at or error(err, 0)
end

local STRANGER = 999999

-- A job at the destination changes, deletes and adds a row of a bucket that is still arriving.
-- Returns whether it did.
function storage.meddle(bucket)
    local notes = box.space.notes
    while statuses[bucket] == 'receiving' and not notes:get(schema.ballast(bucket, 1)[3]) do
        fiber.sleep(0.001)
    end
    local ok, err = pcall(box.atomic, function()
        notes:replace(box.tuple.new(schema.ballast(bucket, 1)):update({ { '=', 6, 'meddled' } }))
        notes:delete(schema.ballast(bucket, 10)[3])
        notes:replace(schema.ballast(bucket, STRANGER))
        if statuses[bucket] ~= 'receiving' then
            box.error(box.error.TRANSACTION_CONFLICT)
        end
    end)
    return ok or not interpreter.is_abort(err) and error(err, 0)
end

function storage.undo_meddling(bucket)
    return insist(box.atomic, function()
        box.space.notes:replace(schema.ballast(bucket, 1))
        box.space.notes:replace(schema.ballast(bucket, 10))
        box.space.notes:delete(schema.ballast(bucket, STRANGER)[3])
    end)
end

-- Asks for more instances than there are. Writes that outwait their timeout are rolled back.
function storage.withhold_quorum(seconds)
    local function require_quorum(count)
        box.cfg({ replication_synchro_quorum = count })
    end
    box.session.su('admin', require_quorum, 3)
    fiber.sleep(seconds)
    box.session.su('admin', require_quorum, 2)
    return true
end

return storage
