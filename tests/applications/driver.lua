-- Runs on the router, which is also the model's instance. It calls the applications, sends their
-- buckets to and fro between two replicasets, and counts what met a moving bucket.

local clock = require('clock')
local fiber = require('fiber')
local generator = require('applications.generator')
local log = require('log')
local model = require('applications.model')
local statements = require('applications.statements')
local tally = require('harness.tally')

local driver = {}

local PATIENT = { timeout = 120 }
-- The ballast of each side's large bucket.
local LARGE_ROWS = { 2500, 5000 }
local APPLICATIONS_IN_LARGE, APPLICATIONS_IN_SMALL, JOBS_IN_BUCKET = 24, 2, 2
-- After so many calls an application gives way to one with other habits.
local CALLS_IN_APPLICATION = 60
local MOST_DIFFERENCES = 1000
-- A run goes on for so many more moves, at most, while some kind has met no moving bucket.
local SPARE_MOVES = 100

local MEDDLING = 'job at the destination'
local CHORES = {
    'snapshot',
    MEDDLING,
    'new or dropped index',
    'new or dropped unsharded space',
    'change of a format',
    'truncation',
}

local KINDS_BY_TRAIT = {
    can_yield = { 'yield' },
    has_savepoints = { 'rollback to a savepoint', 'rollback to an SQL savepoint' },
    switches_triggers_off = { 'write with triggers off' },
    has_jobs = {
        'job with no reference',
        'job under the lock or later',
        'job in a small bucket',
        MEDDLING,
    },
    is_sync = { 'late quorum', 'no quorum' },
}

local run

local function expected_kinds(traits)
    local kinds = {
        'row that enters the bucket',
        'row that leaves the bucket',
        'failed statement',
        'statement outside a transaction',
        'rollback',
        'write by a trigger',
        'routed call in a large bucket',
    }
    for trait, more in pairs(KINDS_BY_TRAIT) do
        for _, kind in ipairs(traits[trait] and more or {}) do
            table.insert(kinds, kind)
        end
    end
    for _, chore in ipairs(CHORES) do
        kinds[#kinds + 1] = chore ~= MEDDLING and chore or nil
    end
    for _, statement in ipairs(statements) do
        table.insert(kinds, statement.kind)
    end
    return kinds
end

local function count(kind, amount)
    run.met[kind] = run.met[kind] and run.met[kind] + (amount or 1)
end

local function has_a_zero()
    for _, times in pairs(run.met) do
        if times == 0 then
            return true
        end
    end
    return false
end

local function is_over()
    local totals, plan = run.totals, run.plan
    local is_hopeless = model.differences[1] or totals.moves >= plan.moves + SPARE_MOVES
    run.is_over = run.is_over
        or #model.differences >= MOST_DIFFERENCES
        or totals.operations >= plan.operations
            and totals.moves >= plan.moves
            and totals.large_moves >= plan.moves / 2
            and (not has_a_zero() or is_hopeless)
    return run.is_over
end

local function spawn(fn, ...)
    local worker = fiber.new(function(...)
        local ok, err = xpcall(fn, debug.traceback, ...)
        if not ok then
            run.is_over, run.is_broken = true, true
            model.complain('the run broke off', '%s', tostring(err))
        end
    end, ...)
    worker:set_joinable(true)
    return worker
end

local function must(name, result, err)
    if result == nil then
        error(('%s failed: %s'):format(name, tostring(err)))
    end
    return result
end

-- A call that takes no reference.
local function ask(side, name, ...)
    return must(name, side.replicaset:callrw('applications.' .. name, { ... }, PATIENT))
end

local function route(bucket, name, ...)
    return must(name, vshard.router.callrw(bucket.id, 'applications.' .. name, { ... }, PATIENT))
end

local function wait(what, condition)
    -- A run that has failed already is not worth a long wait.
    local deadline = clock.monotonic() + (model.differences[1] and 5 or PATIENT.timeout)
    repeat
        local is_met, detail = condition()
        if is_met then
            return
        end
        fiber.sleep(0.005)
        assert(clock.monotonic() < deadline, ('gave up waiting for %s: %s'):format(what, detail))
    until false
end

local function new_application(bucket, is_job)
    run.totals.applications = run.totals.applications + 1
    local plan, number = run.plan, run.totals.applications
    return {
        seed = plan.seed,
        number = number,
        bucket = bucket.id,
        is_job = is_job,
        traits = plan.traits,
    }
end

-- Replays what the storage committed. Returns false if the model can follow no further.
local function replay(bucket, application, number, reply)
    for i, transaction in ipairs(generator.call(application, number)) do
        local outcome = reply.outcomes[i]
        if outcome.error then
            model.complain(
                'an error',
                '[%s] raised %s',
                generator.describe(transaction),
                outcome.error
            )
            return false
        elseif outcome.is_aborted then
            run.totals.aborted = run.totals.aborted + 1
        else
            local trace = model.replay(application, transaction, outcome)
            if not trace then
                return false
            end
            local kinds = transaction.is_undone and { rollback = true } or trace.kinds
            kinds['statement outside a transaction'] = transaction.is_bare or nil
            kinds['job with no reference'] = application.is_job or nil
            kinds['job under the lock or later'] = outcome.may_be_late or nil
            kinds['job in a small bucket'] = application.is_job and not bucket.is_large or nil
            kinds['routed call in a large bucket'] = not application.is_job and bucket.is_large
                or nil
            run.totals.operations = run.totals.operations + trace.count
            bucket.operations = bucket.operations + trace.count
            if bucket.beside_move and reply.parking == bucket.side.parking then
                table.insert(
                    bucket.beside_move,
                    { at = outcome.at, kinds = kinds, count = trace.count }
                )
            end
        end
    end
    return true
end

-- Each move of a bucket gets its share of the operations. A move waits for those of the last, and
-- the applications slow down when they have made those of this one.
local function is_ahead(bucket)
    return bucket.operations > (bucket.moves + 1) * bucket.share
end

-- Makes routed calls, one after another.
local function call_on(bucket)
    while not is_over() do
        local application, stay = new_application(bucket, false), nil
        local is_sound, number = true, 0
        while is_sound and number < CALLS_IN_APPLICATION and not is_over() do
            local reply = route(bucket, 'call', application, number, stay)
            is_sound = (not reply.rows or model.compare(application, reply.rows))
                and replay(bucket, application, number, reply)
            stay, number = reply.stay, number + 1
            for _ = 1, 10 do
                if not is_ahead(bucket) then
                    break
                end
                fiber.sleep(0.1)
            end
        end
        if is_sound and not is_over() then
            model.compare(application, route(bucket, 'rows_of', application))
        end
        if not is_sound or not is_over() then
            route(bucket, 'erase', application)
            model.erase(application, is_sound)
        end
    end
end

-- Works on the bucket's present owner, and goes on there when the bucket has left.
local function work(bucket, side, job)
    for number = 0, math.huge do
        local reply = not run.is_broken and ask(side, 'job', job.application, number)
        if not reply then
            return
        elseif not replay(bucket, job.application, number, reply) then
            job.is_unsound = true
            return
        end
        fiber.sleep(is_ahead(bucket) and 0.02 or 0.002)
    end
end

local function judge_job(bucket, former_side, job)
    local application = job.application
    if not job.is_unsound then
        local reports = ask(former_side, 'late_writes', application)
        local _, late = model.compare(application, route(bucket, 'rows_of', application), reports)
        run.totals.late_writes = run.totals.late_writes + late
    end
    route(bucket, 'erase', application)
    model.erase(application, not job.is_unsound)
end

-- Does a chore as soon as the bucket begins to arrive.
local function do_chore(bucket, move, chore, side)
    while not ask(move.to, 'await_receiving', bucket.id, 0.1) do
        if move.ended_at then
            return
        end
    end
    if chore == MEDDLING then
        -- In the last moments of a transfer this counts as a write on the new owner.
        if ask(move.to, 'meddle', bucket.id) then
            move.needs_mending = ask(move.from, 'status', bucket.id) ~= 'active'
            count(chore, move.needs_mending and 0 or 1)
        end
    else
        local began_at = ask(side, 'chore', chore)
        count(chore, began_at < (move.ended_at or math.huge) and 1 or 0)
    end
end

local function send(bucket, move)
    local last_error
    wait(('bucket %d to move'):format(bucket.id), function()
        -- A transfer that has returned an error may yet be finished by recovery.
        if ask(move.to, 'status', bucket.id) == 'active' then
            return true
        elseif ask(move.to, 'status', bucket.id) ~= 'absent' then
            return false, last_error
        end
        bucket.beside_move = {}
        local args = { bucket.id, move.to.id, PATIENT }
        local is_sent, err =
            move.from.replicaset:callrw('vshard.storage.bucket_send', args, PATIENT)
        last_error = err and err.message
        run.totals.failed_sends = run.totals.failed_sends + (is_sent and 0 or 1)
        return is_sent, last_error
    end)
    move.ended_at = clock.monotonic()
end

-- Only what was committed at the source after the destination had begun to receive is counted.
local function count_meetings(bucket, move)
    local received_at = ask(move.to, 'received_at', bucket.id)
    for _, committed in ipairs(bucket.beside_move) do
        if committed.at > received_at then
            run.totals.beside_moves = run.totals.beside_moves + committed.count
            for kind in pairs(committed.kinds) do
                count(kind)
            end
        end
    end
    bucket.beside_move = nil
end

local function next_chore(draw)
    for _, chore in ipairs(CHORES) do
        if run.met[chore] == 0 and chore ~= run.last_chore then
            run.last_chore = chore
            return chore
        end
    end
    local chore = CHORES[draw(3 * #CHORES)]
    return run.met[chore] and chore
end

local function move_on(bucket)
    local draw, plan = generator.dice(run.plan.seed, 'moves', bucket.id), run.plan
    while not is_over() do
        local move, jobs = { from = bucket.side, to = bucket.side.other }, {}
        for i = 1, plan.traits.has_jobs and JOBS_IN_BUCKET or 0 do
            jobs[i] = { application = new_application(bucket, true) }
            jobs[i].worker = spawn(work, bucket, move.from, jobs[i])
        end
        repeat
            fiber.sleep(0.01)
        until bucket.operations >= bucket.moves * bucket.share or is_over()

        local chore = bucket.is_large and next_chore(draw)
        local side = draw(2) == 1 and move.from or move.to
        local helper = chore and spawn(do_chore, bucket, move, chore, side)
        send(bucket, move)
        wait(('bucket %d to be collected'):format(bucket.id), function()
            local status = ask(move.from, 'status', bucket.id)
            return status == 'absent', status
        end)
        if helper then
            helper:join()
        end
        for _, job in ipairs(jobs) do
            job.worker:join()
        end
        count_meetings(bucket, move)
        bucket.side = move.to
        for _, job in ipairs(jobs) do
            judge_job(bucket, move.from, job)
        end
        if move.needs_mending then
            route(bucket, 'undo_meddling', bucket.id)
        end
        bucket.moves, run.totals.moves = bucket.moves + 1, run.totals.moves + 1
        run.totals.large_moves = run.totals.large_moves + (bucket.is_large and 1 or 0)
        log.info(
            'bucket %d has moved: %s; %s',
            bucket.id,
            tally.list(run.totals),
            tally.list(run.met)
        )
    end
end

-- Holds back either side's quorum while a bucket is arriving. A quorum that never comes ends the
-- transfers, so every large bucket gets through between two of those.
local function withhold_quorums(sides, buckets)
    local draw, timeout = generator.dice(run.plan.seed, 'quorums'), run.plan.synchro_timeout
    local next_loss = 1
    local function least_moves()
        local least = math.huge
        for _, bucket in ipairs(buckets) do
            least = bucket.is_large and math.min(least, bucket.moves) or least
        end
        return least
    end
    while not is_over() do
        local bucket = buckets[draw(#buckets)]
        if ask(bucket.side.other, 'await_receiving', bucket.id, 0.1) then
            local is_late = least_moves() < next_loss
            count(is_late and 'late quorum' or 'no quorum')
            ask(sides[draw(2)], 'withhold_quorum', timeout * (is_late and draw(10) / 50 or 1.2))
            next_loss = is_late and next_loss or least_moves() + draw(2)
            fiber.sleep(draw(10) / 10)
        end
    end
end

local function compare_all()
    model.compare_all({ ask(run.sides[1], 'all_rows'), ask(run.sides[2], 'all_rows') })
end

-- The plan is { seed, traits, operations, moves, synchro_timeout, sides }. A side is a replicaset's
-- { id, parking, buckets }. Returns the differences, the totals, and what met a moving bucket.
function driver.run(plan)
    run = { plan = plan, sides = plan.sides, met = {} }
    run.totals = {
        applications = 0,
        operations = 0,
        beside_moves = 0,
        aborted = 0,
        moves = 0,
        large_moves = 0,
        failed_sends = 0,
        late_writes = 0,
    }
    for _, kind in ipairs(expected_kinds(plan.traits)) do
        run.met[kind] = 0
    end
    model.start()
    local buckets, workers = {}, {}
    for i, side in ipairs(run.sides) do
        side.replicaset, side.other = vshard.router.routeall()[side.id], run.sides[3 - i]
        for j, id in ipairs(side.buckets) do
            local bucket = { id = id, side = side, is_large = j == 1, moves = 0, operations = 0 }
            bucket.share = plan.operations / plan.moves * (bucket.is_large and 1.7 or 0.3)
            table.insert(buckets, bucket)
        end
        model.add_ballast(side.buckets[1], LARGE_ROWS[i])
        ask(side, 'add_ballast', side.buckets[1], LARGE_ROWS[i])
    end
    for _, bucket in ipairs(buckets) do
        table.insert(workers, spawn(move_on, bucket))
        for _ = 1, bucket.is_large and APPLICATIONS_IN_LARGE or APPLICATIONS_IN_SMALL do
            table.insert(workers, spawn(call_on, bucket))
        end
    end
    if plan.traits.is_sync then
        table.insert(workers, spawn(withhold_quorums, run.sides, buckets))
    end
    for _, worker in ipairs(workers) do
        worker:join()
    end
    -- A run that broke off may have left a bucket on its way.
    if not run.is_broken then
        compare_all()
    end
    return { differences = model.differences, totals = run.totals, met = run.met }
end

-- Compares the whole cluster with the model once more, after a run.
function driver.recheck()
    model.differences = {}
    compare_all()
    return model.differences
end

return driver
