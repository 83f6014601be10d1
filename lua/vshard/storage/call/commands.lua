-- `vshard.storage._call`: the commands that routers and other storages send. The protocols' own
-- are in src/protocol/wire. Each returns or raises an error to refuse, and the caller gets
-- `nil, err`.

local driver = require('vshard.driver')
local errors = require('vshard.error')
local host = require('vshard.host')
local info = require('vshard.storage.status.info')
local invoke = require('vshard.storage.invoke')
local msgpack = require('msgpack')
local native = require('vshard.native')
local report = require('vshard.storage.status.report')
local role = require('vshard.storage.setup.role')
local state = require('vshard.storage.state')
local view = require('vshard.storage.call.view')

---@param name string
---@param ... any
---@return any answer, any err
local function serve(name, ...)
    return driver.finish(state.core:serve(name, box.session.id(), ...))
end

---@type table<string, function>
local commands = {
    call_many = require('vshard.storage.call.many'),
    call_on_rows = require('vshard.storage.call.rows'),
    load_rows = require('vshard.storage.call.load'),
    report = report,
    role_wait = role.await_change,
    session_call = require('vshard.storage.call.session'),
}

for _, name in ipairs({
    'rebalancer_apply_routes',
    'rebalancer_request_state',
    unpack(native.COMMANDS),
}) do
    commands[name] = function(...)
        return serve(name, ...)
    end
end

---@param opts? table
---@return table
function commands.info(opts)
    opts = host.lower(opts) or {}
    info.prepare(opts)
    local brief = serve('info', { extended = host.lower(opts.extended) and true })
    return info.brief(brief, opts)
end

---Where Tarantool hands over the arguments encoded, the rows stay so.
---@param raw any
---@return any id, any from, table data, any opts
local function read_recv(raw)
    local cursor = raw:iterator()
    local count, data = cursor:decode_array_header(), {}
    local id, from = cursor:decode(), cursor:decode()
    for i = 1, cursor:decode_array_header() do
        cursor:decode_array_header()
        data[i] = { cursor:decode(), cursor:take() }
    end
    return id, from, data, count > 3 and cursor:decode() or nil
end

---@param id integer
---@param from string
---@param data [string|integer, any][] Spaces, each with rows.
---@param opts? table
---@return true?, vshard.Error?
function commands.bucket_recv(id, from, data, opts)
    if msgpack.is_object and msgpack.is_object(id) then
        id, from, data, opts = read_recv(id)
    end
    if type(id) ~= 'number' or type(data) ~= 'table' then
        error('Usage: vshard.storage.bucket_recv(bucket_id, from, data[, opts])', 0)
    end
    local parts = {}
    for i, part in ipairs(data) do
        local space = box.space[part[1]]
        parts[i] = { space and space.name or tostring(part[1]), msgpack.encode(part[2]) }
    end
    return serve('bucket_recv', id, from, parts, opts)
end

---@param name string
---@param args? any[]
---@param mark? integer With `refusal`, what the beginning of the map gave.
---@param refusal? vshard.Error
---@return true?, any
local function run_map(name, args, mark, refusal)
    if refusal then
        return nil, refusal
    end
    local ok, result = invoke(name, args)
    local _
    _, refusal = state.core:end_map(mark)
    if refusal or not ok then
        return nil, refusal or result
    end
    return true, result
end

---Uses a reference up.
---@param id any
---@param name string
---@param args? any[]
---@return true?, any
function commands.storage_map(id, name, args)
    return run_map(name, args, state.core:begin_map(box.session.id(), id))
end

---Leaves the reference for more functions.
---@param id integer
---@param name string
---@param args? any[]
---@return true?, any
function commands.storage_map_shared(id, name, args)
    return run_map(name, args, state.core:join_map(box.session.id(), id))
end

---@param label string
---@return any
function commands.create_replicaset_recovery_point(label)
    if not box.backup.recovery_point then
        box.error(box.error.UNSUPPORTED, 'This Tarantool', 'recovery points')
    end
    return box.backup.recovery_point.create({ label = label })
end

---@param _ vshard.ViewRun
---@param request [string, any[]]
---@return true?, any
local function map_in_view(_, request)
    local ok, result = invoke(request[1], request[2])
    return ok or nil, result
end

-- The requests of scans. What they return or raise reaches the router as it is.
---@type table<string, function>
local SCANS = {
    view_map = function(ticket, request)
        return view.run(ticket, map_in_view, request)
    end,
}
SCANS.view_crud, SCANS.view_crud_once = require('vshard.compat.crud.storage')(view)

-- Their callers overlook a `nil, err`, so their refusals must be raised.
local RAISES =
    { bucket_test_send = true, bucket_test_gc = true, create_replicaset_recovery_point = true }

-- A replica refuses these before it looks at their arguments.
local FOR_MASTERS =
    { bucket_recv = true, rebalancer_apply_routes = true, recovery_bucket_stat = true }

-- These begin a user's call, other than through `vshard.storage.call`.
local BEGINS_CALL = {
    call_many = true,
    call_on_rows = true,
    storage_ref = true,
    storage_ref_make_with_buckets = true,
    view_crud = true,
    view_map = true,
}

---@param name string
---@param ... any
---@return any ...
return function(name, ...)
    if BEGINS_CALL[name] then
        state.check_alive()
    end
    if SCANS[name] then
        return SCANS[name](...)
    end
    local command = commands[name] or error(('There is no command %s'):format(tostring(name)), 0)
    if FOR_MASTERS[name] and not state.is_master then
        return state.core:not_master()
    end
    local ok, answer, more = pcall(command, ...)
    if not ok then
        answer, more = nil, answer
    end
    if answer ~= nil and more ~= nil then
        return answer, more
    elseif answer ~= nil then
        return answer
    elseif more ~= nil and RAISES[name] then
        error(more, 0)
    elseif more ~= nil then
        return nil, errors.make(more)
    end
end
