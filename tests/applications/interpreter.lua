-- Runs the steps of a generated transaction, on a storage or in the model.

local fiber = require('fiber')
local schema = require('applications.schema')
local statements = require('applications.statements')

local interpreter = {}

local ABORTS = {}
for _, name in ipairs({
    'TRANSACTION_CONFLICT',
    'SYNC_QUORUM_TIMEOUT',
    'SYNC_ROLLBACK',
    'CASCADE_ROLLBACK',
}) do
    ABORTS[box.error[name] or name] = true
end

-- Whether Tarantool has undone the transaction for a reason that lies outside it.
function interpreter.is_abort(err)
    -- SQL has no code of its own for a change of the schema under a statement.
    return type(err) == 'cdata'
        and (ABORTS[err.code] or err.message:find('schema version has changed') ~= nil)
end

local switched_off = { items = 0, lines = 0, notes = 0 }

local function switch_triggers(space, change)
    switched_off[space.name] = switched_off[space.name] + change
    space:run_triggers(switched_off[space.name] == 0)
end

local function run_statement(step, place, trace)
    local space = box.space[step.space]
    if step.triggers_off then
        switch_triggers(space, 1)
    end
    local ok, result = pcall(statements[step.kind].run, space, step, place)
    if step.triggers_off then
        switch_triggers(space, -1)
    end
    if not ok and interpreter.is_abort(result) then
        error(result)
    end
    trace.count = trace.count + 1
    if not ok then
        table.insert(trace.failed, trace.count)
        table.insert(trace.errors, tostring(result))
    end
    return ok, result
end

local function execute(text)
    local _, err = box.execute(text)
    if err then
        error(err)
    end
end

local function run_steps(steps, place, trace, kinds, depth)
    for _, step in ipairs(steps) do
        if step.sleep then
            kinds.yield = true
            place.sleep(step.sleep)
        elseif step.savepoint == 'SQL' then
            execute('SAVEPOINT s' .. depth)
            run_steps(step, place, trace, step.is_undone and {} or kinds, depth + 1)
            execute((step.is_undone and 'ROLLBACK TO s' or 'RELEASE SAVEPOINT s') .. depth)
            if step.is_undone then
                kinds['rollback to an SQL savepoint'] = true
            end
        elseif step.savepoint then
            local savepoint = box.savepoint()
            run_steps(step, place, trace, step.is_undone and {} or kinds, depth + 1)
            if step.is_undone then
                box.rollback_to_savepoint(savepoint)
                kinds['rollback to a savepoint'] = true
            end
        else
            local ok, has_changed = run_statement(step, place, trace)
            if not ok then
                kinds['failed statement'] = true
                kinds[step.kind] = kinds[step.kind] or statements[step.kind].must_fail
            elseif has_changed then
                kinds[step.kind] = true
                kinds['write with triggers off'] = kinds['write with triggers off']
                    or step.triggers_off
                    or nil
                kinds['write by a trigger'] = kinds['write by a trigger']
                    or step.space == 'watched'
                    or nil
            end
        end
    end
end

-- `place` is { parking, sleep }. Returns the trace: the number of statements, which of them failed
-- and why, and the kinds of operation that took effect. It raises an error if the transaction is
-- aborted.
function interpreter.run(transaction, place)
    local trace, id = { count = 0, failed = {}, errors = {}, kinds = {} }, fiber.id()
    schema.running[id] = true
    local ok, err = pcall(run_steps, transaction, place, trace, trace.kinds, 1)
    schema.running[id] = nil
    if not ok then
        error(err, 0)
    end
    return trace
end

return interpreter
