-- Every kind of statement that an application can make. `run(space, s, place)` gets a statement's
-- random operands in `s`, and on memtx returns a true value if it changed a row.

local schema = require('applications.schema')

local statements = {}

local ANY = schema.SPACES
local ORDERED = { 'items', 'lines' }

local function define(kind, spaces, run, needs_transaction)
    local statement = { kind = kind, spaces = spaces, run = run }
    statement.needs_transaction = needs_transaction
    statements[kind] = statement
    table.insert(statements, statement)
end

local function row(s)
    return schema.row(s.id, s.bucket, s.code, s.value)
end

-- Half of the keys of `notes` are equal to the row's only by its collation.
local function key(space, s)
    local own = schema.key(space.name, s.id, s.bucket)
    return type(own) == 'string' and s.value % 2 == 0 and own:upper() or own
end

local function secondary(space, s)
    if space.name == 'lines' then
        return space.index.code, { s.other_code, s.bucket }
    elseif s.value % 2 == 0 then
        return space.index.name, schema.name(s.id)
    end
    return space.index.code, s.other_code
end

local function changes(s)
    local choice = s.value % 3
    return {
        { choice == 0 and '^' or '+', 5, s.value },
        choice == 1 and { '=', 4, s.code } or { ':', 6, 2, 2, ('%02d'):format(s.value % 100) },
    }
end

define('insert', ANY, function(space, s)
    return space:insert(row(s))
end)

define('replace', ANY, function(space, s)
    return space:replace(row(s))
end)

define('update', ANY, function(space, s)
    return space:update(key(space, s), changes(s))
end)

define('upsert', ANY, function(space, s)
    space:upsert(row(s), { { '+', 5, s.value } })
    return true
end)

define('delete', ANY, function(space, s)
    return space:delete(key(space, s))
end)

define('update by a secondary index', ORDERED, function(space, s)
    local index, index_key = secondary(space, s)
    return index:update(index_key, changes(s))
end)

define('delete by a secondary index', ORDERED, function(space, s)
    local index, index_key = secondary(space, s)
    return index:delete(index_key)
end)

define('swap of unique values', ORDERED, function(space, s)
    local first_key, second_key = key(space, s), schema.key(space.name, s.other_id, s.bucket)
    local first, second = space:get(first_key), space:get(second_key)
    if first and second and first.id ~= second.id then
        space:delete(first_key)
        space:update(second_key, { { '=', 4, first.code } })
        return space:insert(first:update({ { '=', 4, second.code } }))
    end
end, true)

define('write under an iterator', ORDERED, function(space, s)
    local last
    for _, found in space:pairs(key(space, s), { iterator = 'GE' }) do
        if found.id < s.id or found.id > s.last_id or found.bucket_id ~= s.bucket then
            break
        end
        last = space:update(schema.key(space.name, found.id, s.bucket), { { '+', 5, 1 } })
    end
    return last
end, true)

define('row of a wrong type', ANY, function(space, s)
    return space:replace(schema.row(s.id, s.bucket, s.code, 'many'))
end)
statements['row of a wrong type'].must_fail = true

local function sql(space, text, ...)
    local result, err = schema.execute(space, text:gsub('@', '"' .. space.name .. '"'), { ... })
    if not result then
        error(err)
    end
    return result.row_count > 0
end

local VALUES = ' INTO @ VALUES (?, ?, ?, ?, ?, ?)'
local ONE = ' WHERE "bucket_id" = ? AND "id" = ?'
local SOME = ' WHERE "bucket_id" = ? AND "id" BETWEEN ? AND ?'

define('SQL INSERT', ORDERED, function(space, s)
    return sql(space, 'INSERT' .. VALUES, unpack(row(s)))
end)

define('SQL INSERT of two rows', ORDERED, function(space, s)
    local values = row(s)
    for _, value in ipairs(schema.row(s.other_id, s.bucket, s.other_code, s.value)) do
        table.insert(values, value)
    end
    return sql(space, 'INSERT' .. VALUES .. ', (?, ?, ?, ?, ?, ?)', unpack(values))
end)

define('SQL REPLACE', ORDERED, function(space, s)
    return sql(space, 'REPLACE' .. VALUES, unpack(row(s)))
end)

define('SQL UPDATE', ORDERED, function(space, s)
    local text = 'UPDATE @ INDEXED BY "pk" SET "count" = "count" + ?' .. SOME
    return sql(space, text, s.value, s.bucket, s.id, s.last_id)
end)

define('SQL UPDATE of a primary key', ORDERED, function(space, s)
    local text = 'UPDATE @ SET "id" = ?, "name" = ?' .. ONE
    return sql(space, text, s.other_id, schema.name(s.other_id), s.bucket, s.id)
end)

define('SQL DELETE', ORDERED, function(space, s)
    local text = 'DELETE FROM @ INDEXED BY "pk"' .. SOME .. ' AND "count" % 2 = 0'
    return sql(space, text, s.bucket, s.id, s.last_id)
end)

-- The rest are not drawn at random. They pass a row between the application's bucket and the
-- parking bucket, which never leaves its replicaset.

statements['insert into another bucket'] = {
    run = function(space, s, place)
        return space:insert(schema.row(s.id, place.parking, s.id, s.value))
    end,
}

local function rebucket(space, s, from, to)
    local found = space:get(s.id)
    if not found or found.bucket_id ~= from then
        return nil
    elseif s.value % 2 == 0 then
        return space:update(s.id, { { '=', 2, to } })
    end
    return space:replace(found:update({ { '=', 2, to } }))
end

statements['row that enters the bucket'] = {
    run = function(space, s, place)
        return rebucket(space, s, place.parking, s.bucket)
    end,
}

statements['row that leaves the bucket'] = {
    run = function(space, s, place)
        return rebucket(space, s, s.bucket, place.parking)
    end,
}

return statements
