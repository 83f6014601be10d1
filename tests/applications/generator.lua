-- Writes applications. A seed and an application's number fix all of its calls, so the storage
-- and the model each work a call out for themselves.
--
-- An application is { seed, number, bucket, is_job, traits }. A call is a list of transactions.
-- A transaction is a list of steps: statements, yields, and savepoints with steps of their own.

local digest = require('digest')
local schema = require('applications.schema')
local statements = require('applications.statements')

local generator = {}

-- In each period of so many calls, one row enters the bucket from another, and leaves again.
local GUEST_PERIOD = 8

-- Returns `draw(n)`, which gives 1 to n.
function generator.dice(...)
    local state = digest.crc32(digest.md5(table.concat({ ... }, ' '))) % 2147483646 + 1
    return function(count)
        state = state * 48271 % 2147483647
        return state % count + 1
    end
end

local habits_by_application = setmetatable({}, { __mode = 'v' })

-- An application has only some of the habits, and so has more of each.
local function habits_of(application)
    local habits = habits_by_application[application.number]
    if habits then
        return habits
    end
    local draw = generator.dice(application.seed, application.number)
    habits = {
        statements = { statements.replace },
        savepoints = application.traits.has_savepoints and draw(3) > 1,
        triggers_off = application.traits.switches_triggers_off and draw(3) > 1,
        yields = application.traits.can_yield and draw(4) > 1,
        longest_sleep = ({ 3, 30, 300 })[draw(3)],
    }
    -- A call that sleeps holds up the lock.
    habits.most_transactions = habits.yields and habits.longest_sleep > 3 and 2 or 8
    for _, statement in ipairs(statements) do
        if draw(3) > 1 then
            table.insert(habits.statements, statement)
        end
    end
    habits_by_application[application.number] = habits
    return habits
end

local function statement(application, habits, draw)
    local chosen, base =
        habits.statements[draw(#habits.statements)], application.number * schema.RANGE
    local space, slot = chosen.spaces[draw(#chosen.spaces)], draw(schema.SLOTS)
    return {
        kind = chosen.kind,
        space = space,
        bucket = application.bucket,
        id = base + slot,
        last_id = base + math.min(slot + 2, schema.SLOTS),
        other_id = base + draw(schema.SLOTS),
        code = base + draw(schema.CODES),
        other_code = base + draw(schema.CODES),
        value = draw(1000),
        -- The switch is the whole space's, and other applications need the triggers of `watched`.
        triggers_off = habits.triggers_off and space ~= 'watched' and draw(4) == 1,
    }
end

local function steps(application, habits, draw, depth)
    local list = {}
    for i = 1, draw(depth == 1 and 8 or 3) do
        local choice = draw(12)
        if choice <= 2 and habits.savepoints and depth < 3 then
            list[i] = steps(application, habits, draw, depth + 1)
            list[i].savepoint = draw(3) == 1 and 'SQL' or 'box'
            list[i].is_undone = draw(4) > 1
        elseif (choice == 3 or choice == 4) and habits.yields then
            list[i] = { sleep = (draw(habits.longest_sleep) - 1) / 1000 }
        else
            list[i] = statement(application, habits, draw)
        end
    end
    return list
end

local function transaction(application, habits, draw)
    -- A job must be able to roll back: see `storage.job`. A vinyl statement can yield.
    if draw(4) == 1 and not (application.is_job and application.traits.engine == 'vinyl') then
        local single = statement(application, habits, draw)
        return { single, is_bare = not statements[single.kind].needs_transaction }
    end
    local list = steps(application, habits, draw, 1)
    list.is_undone = draw(12) == 1
    return list
end

function generator.call(application, number)
    local draw = generator.dice(application.seed, application.number, number)
    local habits, call = habits_of(application), {}
    for i = 1, application.is_job and 1 or draw(habits.most_transactions) do
        call[i] = transaction(application, habits, draw)
    end
    local function with_guest(kind)
        local id = application.number * schema.RANGE + 1000 + math.floor(number / GUEST_PERIOD)
        local step = { kind = kind, space = 'items', bucket = application.bucket, id = id }
        step.value = draw(1000)
        table.insert(call, { step })
    end
    if application.is_job then
        return call
    elseif number % GUEST_PERIOD == 0 then
        with_guest('insert into another bucket')
        with_guest('row that enters the bucket')
    elseif number % GUEST_PERIOD == GUEST_PERIOD - 1 then
        with_guest('row that leaves the bucket')
    end
    return call
end

-- A transaction in one line.
function generator.describe(list)
    local parts = {}
    for i, step in ipairs(list) do
        if step.savepoint then
            parts[i] = ('savepoint { %s }'):format(generator.describe(step))
        elseif step.sleep then
            parts[i] = 'yield'
        else
            local switch = step.triggers_off and ' with triggers off' or ''
            parts[i] = ('%s %s %d%s'):format(step.kind, step.space, step.id % schema.RANGE, switch)
        end
    end
    return table.concat(parts, '; ') .. (list.is_undone and '; rollback' or '')
end

return generator
