-- The spaces that generated applications write to, alike on the storages and in the model.
--
-- Each application has a range of ids and of unique codes to itself. So its transactions commute
-- with those of the others, and its own order is all that a replay needs of its bucket's order.

local fiber = require('fiber')

local schema = {}

schema.SPACES = { 'items', 'lines', 'watched', 'notes' }
schema.RANGE = 1e6
-- An application writes to the ids 1 to SLOTS of its range, and takes its codes from 1 to CODES.
schema.SLOTS, schema.CODES = 10, 24

schema.FORMAT = {
    { 'id', 'unsigned' },
    { 'bucket_id', 'unsigned' },
    { 'name', 'string' },
    { 'code', 'unsigned' },
    { 'count', 'unsigned' },
    { 'text', 'string' },
}

-- The fibers that are running an application. Its triggers do nothing in any other.
schema.running = {}

function schema.name(id)
    return ('key%d'):format(id)
end

function schema.row(id, bucket, code, count)
    return { id, bucket, schema.name(id), code, count, 'text' }
end

function schema.key(space, id, bucket)
    return space == 'lines' and { bucket, id } or space == 'notes' and schema.name(id) or id
end

-- One trigger changes or drops a write, and the other repeats it in another space.
local function set_triggers(space)
    space:before_replace(function(old, new)
        if not schema.running[fiber.id()] or new == nil or type(new[5]) ~= 'number' then
            return new
        elseif new[5] % 5 == 0 then
            return old
        end
        return new[5] % 5 == 1 and new:update({ { '=', 6, 'stamped' } }) or new
    end)
    space:on_replace(function(old, new)
        if not schema.running[fiber.id()] then
            return
        elseif new then
            box.space.notes:replace(new)
        elseif old then
            box.space.notes:delete(old[3])
        end
    end)
end

-- `options` are those of a space.
function schema.create(options)
    local function create(name, primary)
        local space = box.schema.space.create(name, table.copy(options))
        space:format(schema.FORMAT)
        space:create_index('pk', primary)
        space:create_index('bucket_id', { parts = { 'bucket_id' }, unique = false })
        return space
    end
    local items = create('items', { parts = { 'id' } })
    items:create_index('name', { parts = { 'name' } })
    items:create_index('code', { parts = { 'code' } })
    local lines = create('lines', { parts = { 'bucket_id', 'id' } })
    lines:create_index('code', { parts = { 'code', 'bucket_id' } })
    local kind = options.engine == 'vinyl' and 'TREE' or 'HASH'
    local watched = create('watched', { parts = { 'id' }, type = kind })
    -- With no other unique index, vinyl writes here without reading.
    create('notes', { parts = { { 3, 'string', collation = 'unicode_ci' } } })
    create('scratch', { parts = { 'id' } })
    set_triggers(watched)
end

-- Rows that only make a bucket large. They are copied after the applications' rows.
function schema.ballast(bucket, number)
    local id = 1e12 + bucket * schema.RANGE + number
    return schema.row(id, bucket, id, 0)
end

function schema.add_ballast(bucket, count)
    for first = 1, count, 500 do
        box.atomic(function()
            for number = first, math.min(first + 499, count) do
                box.space.notes:replace(schema.ballast(bucket, number))
            end
        end)
        fiber.yield()
    end
end

function schema.label(space, id)
    return ('%s %d'):format(space, id)
end

function schema.application_of(label)
    return math.floor(tonumber(label:match('%d+')) / schema.RANGE)
end

function schema.text(row)
    return ('%d, %d, %s, %d, %d, %s'):format(row[1], row[2], row[3], row[4], row[5], row[6])
end

-- Calls `visit(space, key, row)` for the rows in an application's slots.
function schema.each_row(application, visit)
    for _, name in ipairs(schema.SPACES) do
        for slot = 1, schema.SLOTS do
            local key =
                schema.key(name, application.number * schema.RANGE + slot, application.bucket)
            local row = box.space[name]:get(key)
            if row then
                visit(box.space[name], key, row)
            end
        end
    end
end

-- Those rows as text, by their labels.
function schema.rows_of(application)
    local rows = {}
    schema.each_row(application, function(space, _, row)
        rows[schema.label(space.name, row.id)] = schema.text(row)
    end)
    return rows
end

function schema.erase(application)
    box.atomic(schema.each_row, application, function(space, key)
        space:delete(key)
    end)
end

-- Every row of this instance in the same form, with 0 for the id of its parking bucket.
function schema.all_rows(parking)
    local rows = {}
    for _, name in ipairs(schema.SPACES) do
        for _, tuple in ipairs(box.space[name]:select({}, { limit = 1e9 })) do
            local row = tuple:totable()
            row[2] = row[2] == parking and 0 or row[2]
            rows[schema.label(name, row[1])] = schema.text(row)
        end
    end
    return rows
end

-- Tarantool can crash if a space is altered while an SQL statement on it yields, as on vinyl. So
-- the two take turns.
local statements_running, is_altering = 0, false

function schema.execute(space, text, values)
    if space.engine ~= 'vinyl' then
        return box.execute(text, values)
    end
    while is_altering do
        require('fiber').sleep(0.001)
    end
    statements_running = statements_running + 1
    local result, err = box.execute(text, values)
    statements_running = statements_running - 1
    return result, err
end

function schema.alter(job)
    is_altering = true
    while statements_running > 0 do
        require('fiber').sleep(0.001)
    end
    local ok, err = pcall(job)
    is_altering = false
    return ok or error(err, 0)
end

return schema
