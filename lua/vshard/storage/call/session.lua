-- A call of a router's session. src/storage/reads/session.rs says when this instance may serve it.

local driver = require('vshard.driver')
local refs = require('vshard.storage.bucket.refs')
local state = require('vshard.storage.state')
local storage_call = require('vshard.storage.call')

local NULL = box.NULL

---@param value any
---@return any
local function or_null(value)
    if value == nil then
        return NULL
    end
    return value
end

---Returns an array of what `vshard.storage.call` did, and after a write this instance's position;
---or `nil, err` if the function did not run.
---@param id integer
---@param is_write boolean
---@param position table<integer, integer> Empty if the session has not written here.
---@param patience number Seconds to wait for that position.
---@param name string
---@param args? any[]
---@return any[]?, any
return function(id, is_write, position, patience, name, args)
    local _, refusal
    refs.await_opening()
    if not is_write then
        _, refusal = driver.finish(state.core:admit_read(id, position, patience))
    elseif state.is_master and next(position) then
        _, refusal = driver.finish(state.core:await_session(position, patience))
    end
    if refusal then
        return nil, refusal
    end
    local ok, first, second = storage_call(id, is_write and 'write' or 'read', name, args)
    if ok == nil then
        return nil, first
    end
    return { ok, or_null(first), or_null(second) }, is_write and box.info.vclock or nil
end
