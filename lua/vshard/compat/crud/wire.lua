-- The form of crud's requests, and of the answers that it waits for.

local errors = require('vshard.error')
local host = require('vshard.host')

local wire = {}

---Each request is a call of this function, with the arguments `{user, function, ...}`.
wire.ENTRY = '_crud.call_on_storage'

---The functions that write one row.
wire.ROW_WRITES = {
    ['_crud.insert_on_storage'] = true,
    ['_crud.replace_on_storage'] = true,
    ['_crud.update_on_storage'] = true,
    ['_crud.upsert_on_storage'] = true,
    ['_crud.delete_on_storage'] = true,
}

---An error as a direct call's future gives it: Tarantool's own are `box.error` objects.
---@param err any
---@return any
function wire.error(err)
    local is_tarantools = type(err) == 'table' and err.code and err.message
    if is_tarantools and not (errors.name_of(err) or err.class_name) then
        return host.client_error(err.code, err.message)
    end
    return err
end

---@param future { run: function }
---@param timeout? number
---@return any, any
local function wait_result(future, timeout)
    local result, err = future.run(timeout)
    if host.is_null(result) then
        return nil, wire.error(err)
    end
    return result
end

---What an async request returns. crud tells its timeout only when it waits, so the work begins
---then. A request must not fail before that: crud takes a missing future for the end of a select.
---@param run fun(timeout: number?): any, any
---@return table
function wire.future(run)
    return { run = run, wait_result = wait_result }
end

return wire
