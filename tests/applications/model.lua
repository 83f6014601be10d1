-- The unsharded instance. It replays each transaction that a storage has committed, and says where
-- the cluster's rows differ from its own.

local generator = require('applications.generator')
local interpreter = require('applications.interpreter')
local schema = require('applications.schema')

local model = { differences = {} }

local ABSENT = 'no row'
local place = { parking = 0, sleep = function() end }

-- By label: the transaction that last changed the row, and what it was before each change that may
-- have come after the cut.
local last_writes, earlier_rows = {}, {}

-- The applications, by number, that have been found to differ, and were not replayed to their end.
local unsound = {}

function model.start()
    schema.create({})
end

model.add_ballast = schema.add_ballast

function model.complain(heading, format, ...)
    table.insert(model.differences, { heading = heading, text = format:format(...) })
end

local function remember(changes, transaction, may_be_late)
    for _, old, new, space_id in changes() do
        local row = new or old
        if row then
            local label = schema.label(box.space[space_id].name, row[1])
            last_writes[label] = transaction
            if may_be_late then
                earlier_rows[label] = earlier_rows[label] or {}
                earlier_rows[label][old and schema.text(old) or ABSENT] = true
            end
        end
    end
end

-- Returns the trace, or nil if the storage saw other statements fail than the model does.
function model.replay(application, transaction, outcome)
    transaction.is_job = application.is_job
    box.begin()
    local trace = interpreter.run(transaction, place)
    if transaction.is_undone then
        box.rollback()
    else
        box.on_commit(function(changes)
            remember(changes, transaction, outcome.may_be_late)
        end)
        box.commit()
    end
    if table.concat(trace.failed, ' ') == table.concat(outcome.failed, ' ') then
        return trace
    end
    model.complain(
        'another outcome',
        'in [%s] the storage had the errors [%s], and the model [%s]',
        generator.describe(transaction),
        table.concat(outcome.errors, '; '),
        table.concat(trace.errors, '; ')
    )
end

-- A row may lack only changes that came under the lock or later, and only if the report has it
-- as the model does.
local function is_excused(label, found, expected, reports)
    for _, reported in ipairs((earlier_rows[label] or {})[found] and reports[label] or {}) do
        if (reported or ABSENT) == expected then
            return true
        end
    end
    return false
end

-- Returns whether all agree, and how many rows did so only by a report.
local function compare(found_rows, expected_rows, reports)
    local labels, agrees, late_count = {}, true, 0
    for _, rows in ipairs({ found_rows, expected_rows }) do
        for label in pairs(rows) do
            labels[label] = true
        end
    end
    for label in pairs(labels) do
        local found, expected = found_rows[label] or ABSENT, expected_rows[label] or ABSENT
        if found ~= expected and is_excused(label, found, expected, reports) then
            late_count = late_count + 1
        elseif found ~= expected and not unsound[schema.application_of(label)] then
            agrees = false
            local last = last_writes[label] or {}
            model.complain(
                last.is_job and "a job's row" or 'a row',
                '%s is [%s] in the cluster and [%s] in the model, after [%s]',
                label,
                found,
                expected,
                generator.describe(last)
            )
        end
    end
    return agrees, late_count
end

function model.compare(application, rows, reports)
    return compare(rows, schema.rows_of(application), reports or {})
end

-- Empties an application's slots. Its other rows are compared in the end, if it was sound.
function model.erase(application, is_sound)
    unsound[application.number] = not is_sound or nil
    schema.erase(application)
end

-- `shares` has all the rows of each replicaset.
function model.compare_all(shares)
    local rows = {}
    for _, share in ipairs(shares) do
        for label, text in pairs(share) do
            if rows[label] then
                model.complain('a row', '%s is on two replicasets', label)
            end
            rows[label] = text
        end
    end
    compare(rows, schema.all_rows(0), {})
end

return model
