-- `insert_many`, `replace_many` and `upsert_many`. crud splits the rows by replicaset, makes an
-- async request of each part, and then waits for them in turn. Its first wait writes the rows of
-- all the parts, so that one replicaset in trouble does not use up the time of the others.

local errors = require('vshard.error')
local host = require('vshard.host')
local wire = require('vshard.compat.crud.wire')

-- The arguments are the user, the function, the space, the rows, for an upsert each row's
-- operations, and the options.
local SPACE, ROWS = 3, 4

---@class vshard.CrudBatch
---@field args any[] With the rows of all the parts.
---@field columns integer[]
---@field replies? vshard.RowsReply[] Present, like the next, once it has run.
---@field errors table<integer, any>
---@field flaw? any Why it could not run.

---@param list any[]
---@param more any
local function extend(list, more)
    for _, item in ipairs(host.lower(more) or {}) do
        list[#list + 1] = item
    end
end

---@param router vshard.Router
---@param batch vshard.CrudBatch
---@param timeout number
---@return any err If nothing could be sent.
local function run(router, batch, timeout)
    local args, deadline = batch.args, host.clock() + math.min(timeout, host.FOREVER)
    local utils, options, buckets = require('crud.common.utils'), args[#args], {}
    local space, err = utils.get_space(args[SPACE], router, { timeout = timeout, read_only = true })
    local field = space and utils.get_bucket_id_fieldno(space)
    if not field then
        return err or host.client_error(box.error.PROC_LUA, "the space's schema has just changed")
    end
    for place, row in ipairs(args[ROWS]) do
        buckets[place] = row[field]
    end
    batch.replies, batch.errors = router:write_rows({
        func = wire.ENTRY,
        args = args,
        columns = batch.columns,
        buckets = buckets,
        is_whole = options.stop_on_error == true or options.rollback_on_error == true,
        deadline = deadline,
    })
end

---What crud's function returns for one part: the rows, the errors and the schema's version. If all
---its rows were in one request that failed, `nil, err`. A refused row has an error of its own.
---@param batch vshard.CrudBatch
---@param first integer
---@param last integer
---@return any[]?, any
local function result_of(batch, first, last)
    local rows, failures, shared, version = {}, {}, batch.errors[first], nil
    for place = first, last do
        local err = batch.errors[place]
        shared = shared == err and shared or nil
        if err then
            local row = batch.args[ROWS][place]
            table.insert(failures, { err = wire.error(err), operation_data = row })
        end
    end
    if shared and not errors.name_of(shared) then
        return nil, shared
    end
    for _, reply in ipairs(batch.replies) do
        local values, errs = reply.values, host.lower(reply.values[2])
        if reply.first >= first and reply.first <= last then
            extend(rows, values[1])
            -- For a space that does not exist, an upsert gives one error and no list.
            extend(failures, errs and errs.class_name and { errs } or errs)
            version = host.lower(values[3]) or version
        end
        version = version or host.lower(values[3])
    end
    return { rows, failures[1] and failures, version }
end

---crud makes the requests of one batch with the same table of options, and does not yield between.
---@type vshard.CrudBatch?
local gathering

---@type vshard.CrudHandler
return function(router, _, args, opts, bucket, replicaset, direct)
    local batch = gathering
    if not (batch and batch.args[#args] == args[#args]) then
        if not bucket then
            return direct(replicaset, nil, wire.ENTRY, args, opts)
        end
        batch = { args = { host.unpack(args) }, columns = {}, errors = {} }
        for column = ROWS, #args - 1 do
            batch.args[column] = {}
            table.insert(batch.columns, column)
        end
        gathering = batch
    end
    local first = #batch.args[ROWS] + 1
    for _, column in ipairs(batch.columns) do
        extend(batch.args[column], args[column])
    end
    local last = #batch.args[ROWS]
    return wire.future(function(timeout)
        if not (batch.replies or batch.flaw) then
            gathering = nil
            batch.flaw = run(router, batch, timeout or host.FOREVER)
        end
        if batch.flaw then
            return nil, batch.flaw
        end
        return result_of(batch, first, last)
    end)
end
