-- Error objects and alerts. An error's type, code, name and named fields are interface, and its
-- wording is not. Codes below 1000 are shared with upstream.

local host = require('vshard.host')

---@class vshard.Error
---@field type string 'ShardingError', or one of Tarantool's error types
---@field code integer
---@field message string
---@field name? string
---@field [string] any

---@alias vshard.Alert [string, string] A name and a message.

-- By code: the name, the fields in the order of the constructor's arguments, and the message.
-- stylua: ignore
local KINDS = {
    { 'WRONG_BUCKET', 'bucket_id reason destination', 'Bucket {1} cannot be used here: {2}' },
    { 'NON_MASTER', 'replica replicaset master', 'Instance {1} is not the master of {2}' },
    { 'BUCKET_ALREADY_EXISTS', 'bucket_id', 'There is a bucket {1} already' },
    { 'NO_SUCH_REPLICASET', 'replicaset', 'The config has no replicaset {1}' },
    { 'MOVE_TO_SELF', 'bucket_id replicaset', 'Bucket {1} is in replicaset {2} as it is' },
    { 'MISSING_MASTER', 'replicaset', 'Replicaset {1} has no known master' },
    { 'TRANSFER_IS_IN_PROGRESS', 'bucket_id destination', 'Bucket {1} is being moved' },
    { 'UNREACHABLE_REPLICASET', 'replicaset bucket_id', 'Replicaset {1} is out of reach' },
    { 'NO_ROUTE_TO_BUCKET', 'bucket_id', 'No replicaset has bucket {1}' },
    -- The tt tool looks for the words "already bootstrapped".
    { 'NON_EMPTY', '', 'There are buckets: the cluster is already bootstrapped' },
    { 'UNREACHABLE_MASTER', 'replicaset reason', 'The master of {1} is out of reach: {2}' },
    { 'OUT_OF_SYNC', '', 'This replica is far behind its master' },
    { 'HIGH_REPLICATION_LAG', 'lag', 'This replica is {1} s behind its master' },
    { 'UNREACHABLE_REPLICA', 'replica', 'Replica {1} is not replicating' },
    { 'LOW_REDUNDANCY', '', 'Just one replica is replicating' },
    { 'INVALID_REBALANCING', '', 'Buckets are arriving while others leave' },
    { 'SUBOPTIMAL_REPLICA', '', 'Reads in replicaset {1} do not go to its nearest instance' },
    { 'UNKNOWN_BUCKETS', 'not_discovered_cnt', 'The owners of {1} buckets are not known' },
    { 'REPLICASET_IS_LOCKED', '', 'The replicaset has lock = true' },
    { 'OBJECT_IS_OUTDATED', '', 'This object is from an earlier config; ask the router again' },
    { 'ROUTER_ALREADY_EXISTS', 'router_name', 'There is a router named {1} already' },
    { 'BUCKET_IS_LOCKED', 'bucket_id', 'Bucket {1} takes no such calls now' },
    { 'INVALID_CFG', 'reason', 'The config is wrong: {1}' },
    { 'BUCKET_IS_PINNED', 'bucket_id', 'Bucket {1} is pinned and cannot move' },
    { 'TOO_MANY_RECEIVING', '', 'The destination is at rebalancer_max_receiving' },
    { 'STORAGE_IS_REFERENCED', '', 'A map-reduce call is using the storage' },
    { 'STORAGE_REF_ADD', 'reason', 'The storage cannot be referenced: {1}' },
    { 'STORAGE_REF_USE', 'reason', 'The reference to the storage cannot be used: {1}' },
    { 'STORAGE_REF_DEL', 'reason', 'The reference to the storage cannot be dropped: {1}' },
    { 'BUCKET_RECV_DATA_ERROR', 'bucket_id space tuple reason',
        'Space {2} rejected a row of bucket {1}: {4}' },
    [32] = { 'REPLICASET_IN_BACKOFF', 'replicaset error', 'No instance of {1} takes calls: {2}' },
    [33] = { 'STORAGE_IS_DISABLED', 'reason', 'The storage is disabled: {1}' },
    [34] = { 'BUCKET_IS_CORRUPTED', 'bucket_id reason', 'Bucket {1} is in a bad state: {2}' },
    [35] = { 'ROUTER_IS_DISABLED', 'reason', 'The router is disabled: {1}' },
    [36] = { 'BUCKET_GC_ERROR', 'reason', 'Moved buckets cannot be deleted: {1}' },
    [37] = { 'STORAGE_CFG_IS_IN_PROGRESS', '', 'Another fiber is configuring the storage' },
    [38] = { 'ROUTER_CFG_IS_IN_PROGRESS', 'router_name', 'Another fiber is configuring {1}' },
    [39] = { 'BUCKET_INVALID_UPDATE', 'bucket_id reason', 'Bucket {1} cannot be changed so: {2}' },
    [40] = { 'VHANDSHAKE_NOT_COMPLETE', 'replica', 'Instance {1} has not identified itself yet' },
    [41] = { 'INSTANCE_NAME_MISMATCH', 'expected_name actual_name', 'Expected {1}, found {2}' },
    [42] = { 'MASTER_NOT_SYNCED', 'replica replicaset',
        'Master {1} has not caught up with the other instances of {2}' },

    [1000] = { 'MULTIPLE_MASTERS', 'replicaset master rivals',
        'Replicaset {1} has several masters: writes go to {2}, but {3} is writable too. '
            .. 'Make all but one read-only' },
    [1001] = { 'IDENTITY_MISMATCH', 'replica reason', 'Instance {1} {2}. Correct its uri' },
    [1002] = { 'AUTHENTICATION_FAILED', 'replica reason',
        'Instance {1} {2}. Correct the credentials in its uri' },
    [1003] = { 'DOUBLED_BUCKETS', 'buckets',
        'Buckets have several owners: {1}. Run `vshard doctor --repair`' },
    [1004] = { 'LOST_BUCKETS', 'buckets',
        'No replicaset in the config owns buckets {1}. Add the replicaset that has them, run '
            .. 'bootstrap again if it was cut short, or run `vshard doctor --repair`' },
    [1005] = { 'BACKGROUND_TASK_FAILED', 'reason',
        'A background task failed and was restarted: {1}. Please report this' },
    [1006] = { 'PEER_TOO_OLD', 'replica',
        'Instance {1} runs a vshard older than 0.1.41, so no buckets move. Upgrade it' },
    [1007] = { 'TRANSFER_FAILED', 'reason', 'The transfer was given up: {1}' },
    [1008] = { 'REBALANCING_BLOCKED', 'reason', 'Buckets cannot move: {1}' },
    [1009] = { 'SWITCHOVER_FAILED', 'replicaset master reason',
        'The switchover in {1} failed: {3}. The master now is {2|not known}' },
    [1010] = { 'UNREPLICATED_WRITES', 'replica count',
        'This master lacks {2} changes that instance {1} has. Mend the replication from there' },
    [1011] = { 'INSTANCES_DIVERGED', 'reason', 'The instances may hold different rows: {1}' },
    [1012] = { 'SCHEMA_DRIFT', 'replicaset reason',
        'The rows would not mean the same in replicaset {1}: {2}' },
    [1019] = { 'NO_ROOM', 'bucket_id replicaset reason',
        'Replicaset {2} has no room for bucket {1}: {3}' },
    [1020] = { 'SIZES_UNKNOWN', 'reason', 'Not every bucket could be ranked: {1}' },

    [1029] = { 'REPLICA_IS_BEHIND', 'replica reason', 'Instance {1} cannot serve the call: {2}' },
    [1030] = { 'INVALID_TOKEN', 'reason', "The session's token cannot be used: {1}" },
    [1031] = { 'POSITION_UNKNOWN', 'reason',
        'The write has run, but the session may not see it: the master gave no position: {1}' },
    [1039] = { 'IDLE_REFERENCE', 'reason',
        'An unused map-reduce reference holds up transfers and switchovers: {1}' },
    [1040] = { 'LATE_WRITES', 'saved path unsaved',
        'Code that takes no bucket reference wrote to buckets that had left: '
        .. '{1} rows are saved in {2}, and {3} did not fit' },
    [1050] = { 'VIEW_IS_LOST', 'reason', 'The scan has lost its view of the buckets: {1}' },
    [1051] = { 'CRUD_UNGUARDED', 'reason',
        "While buckets move, crud's scans may miss rows or repeat them: {1}" },
    [1080] = { 'BUCKETS_UNVERIFIED', 'replicasets',
        'Since its start, this instance has not compared its buckets with those of {1}' },
    [1081] = { 'RESTORE_PENDING', 'replicasets',
        'This instance was restored, and serves nothing until it has heard from {1}' },
    [1082] = { 'STALE_BUCKETS', 'count buckets',
        'This master withholds {1} buckets that other replicasets have, among them {2}' },
    [1120] = { 'OUTCOME_UNKNOWN', 'reason', 'The call may or may not have taken effect: {1}' },
    [1121] = { 'RESULT_UNKNOWN', '',
        'The call has committed and does not run again, but its result was not kept' },
    [1122] = { 'KEY_IS_REUSED', '',
        'The idempotency key belongs to a call with another function or other arguments' },
    [1123] = { 'RETRY_REFUSED', 'reason', 'The call has not run, since it could run twice: {1}' },
}

local errors = {}

---@type table<string, integer>
errors.code = {}
for code, kind in pairs(KINDS) do
    errors.code[kind[1]] = code
end

-- Tarantool's own codes.
local PROC_LUA, NO_CONNECTION, TIMEOUT = 32, 77, 78

local error_mt = { __tostring = host.to_json }
local alert_mt = { __serialize = 'seq' }

---The message of an error of any form.
---@param err any
---@return string
function errors.describe(err)
    local has_message = type(err) == 'table' or host.is_box_error(err)
    return tostring(has_message and err.message or err)
end

---@param code integer
---@param args any[]
---@return string name, string message
local function phrase(code, args)
    local kind = KINDS[code] or error('there is no vshard error with code ' .. tostring(code), 3)
    local message = kind[3]:gsub('{(%d)|?([^}]*)}', function(position, otherwise)
        local value = args[tonumber(position)]
        return value == nil and otherwise ~= '' and otherwise or errors.describe(value)
    end)
    return kind[1], message
end

---@param code integer One of `vshard.error.code`.
---@param ... any The error's named fields, in order.
---@return vshard.Error
function errors.vshard(code, ...)
    local args = { ... }
    local name, message = phrase(code, args)
    local err = { type = 'ShardingError', code = code, name = name, message = message }
    local position = 0
    for field in KINDS[code][2]:gmatch('%S+') do
        position = position + 1
        err[field] = args[position]
    end
    return setmetatable(err, error_mt)
end

---Like `vshard`, by the error's name.
---@param name string
---@param ... any
---@return vshard.Error
function errors.new(name, ...)
    return errors.vshard(errors.code[name], ...)
end

---Adds the cause to an error's message, and keeps it in `reason`.
---@param err vshard.Error
---@param reason string
---@return vshard.Error
function errors.because(err, reason)
    err.reason, err.message = reason, err.message .. ': ' .. reason
    return err
end

---Like `new`, with the fields by their names. A `reason` that the error lacks joins its message.
---@param name string
---@param fields table<string, any>
---@return vshard.Error
function errors.from_fields(name, fields)
    local args, count = {}, 0
    for field in KINDS[errors.code[name]][2]:gmatch('%S+') do
        count = count + 1
        args[count] = fields[field]
    end
    local err = errors.new(name, host.unpack(args, 1, count))
    return fields.reason and not err.reason and errors.because(err, fields.reason) or err
end

---@param code integer
---@param ... any
---@return vshard.Alert
function errors.alert(code, ...)
    return setmetatable({ phrase(code, { ... }) }, alert_mt)
end

---@param err vshard.Error
---@return vshard.Alert
function errors.as_alert(err)
    return setmetatable({ err.name, err.message }, alert_mt)
end

---A `box.error` object, and the chain of its causes, as tables.
---@param original any
---@return vshard.Error
function errors.box(original)
    local first = setmetatable(original:unpack(), error_mt)
    local last = first
    while last.prev ~= nil do
        last.prev = setmetatable(last.prev:unpack(), error_mt)
        last = last.prev
    end
    return first
end

---Whatever was raised or returned as an error, as an error table.
---@param raised any
---@return vshard.Error
function errors.make(raised)
    if type(raised) == 'string' then
        raised = host.client_error(PROC_LUA, raised)
    end
    if host.is_box_error(raised) then
        return errors.box(raised)
    end
    return type(raised) == 'table' and setmetatable(raised, error_mt) or raised
end

---The error whose `tostring` this is, which is how a raised one crosses the network.
---@param text string
---@return vshard.Error?
function errors.from_string(text)
    local ok, err = pcall(host.from_json, text)
    if ok and type(err) == 'table' then
        local is_whole = type(err.type) == 'string' and type(err.message) == 'string'
        return is_whole and type(err.code) == 'number' and errors.make(err) or nil
    end
    return nil
end

---@param reason? string What was being waited for.
---@return vshard.Error
function errors.timeout(reason)
    local err = errors.make(host.client_error(TIMEOUT))
    return reason and errors.because(err, reason) or err
end

---@param text string
---@return vshard.Error
function errors.no_connection(text)
    return errors.make(host.client_error(NO_CONNECTION, text))
end

---@param err any
---@return boolean
function errors.is_timeout(err)
    if err.type == 'TimedOut' or err.code == TIMEOUT then
        return true
    end
    return err.code == PROC_LUA and err.message == 'Timeout exceeded'
end

---The name of a sharding error, or nil for any other value.
---@param err any
---@return string?
function errors.name_of(err)
    local kind = type(err) == 'table' and err.type == 'ShardingError' and KINDS[err.code]
    return kind and kind[1] or nil
end

return errors
