-- `vshard.storage._call`: the commands that routers and other storages send. Each raises an error
-- to refuse, which reaches the caller as `nil, err`.

local bootstrap = require('vshard.storage.bootstrap')
local catch_up = require('vshard.storage.catch_up')
local errors = require('vshard.error')
local info = require('vshard.storage.status.info')
local load = require('vshard.storage.load')
local map = require('vshard.storage.map')
local mover = require('vshard.storage.mover')
local receive = require('vshard.storage.receive')
local receive_upstream = require('vshard.storage.receive_upstream')
local replicas = require('vshard.storage.replicas')
local role = require('vshard.storage.setup.role')
local testimony = require('vshard.storage.testimony')

---@type table<string, function>
local commands = {
    -- Those that upstream has too.
    info = info.brief,
    bucket_recv = receive_upstream.bucket_recv,
    bucket_test_gc = replicas.answer_in_use,
    bucket_test_send = replicas.answer_settle,
    rebalancer_apply_routes = mover.apply_routes,
    rebalancer_request_state = load.for_upstream,
    recovery_bucket_stat = testimony.give_to_upstream,
    storage_bucket_checkpoint = catch_up.checkpoint,
    storage_map = map.storage_map,
    storage_ref = map.storage_ref,
    storage_ref_check_with_buckets = map.storage_ref_check_with_buckets,
    storage_ref_make_with_buckets = map.storage_ref_make_with_buckets,
    storage_unref = map.storage_unref,
    create_replicaset_recovery_point = function(label)
        if not box.backup.recovery_point then
            box.error(box.error.UNSUPPORTED, 'This Tarantool', 'recovery points')
        end
        return box.backup.recovery_point.create({ label = label })
    end,

    -- Ours, sent only to a storage whose `info` has the `extended` field.
    bootstrap_clear = bootstrap.bootstrap_clear,
    bootstrap_create = bootstrap.bootstrap_create,
    bootstrap_plan = bootstrap.bootstrap_plan,
    bootstrap_state = bootstrap.bootstrap_state,
    bucket_testimony = testimony.give,
    rebalancer_assign = load.assign,
    rebalancer_load = load.await,
    rebalancer_recall = mover.drop_routes,
    replica_wait = replicas.answer_wait,
    role_wait = role.await_change,
    transfer_abort = receive.transfer_abort,
    transfer_activate = receive.transfer_activate,
    transfer_open = receive.transfer_open,
    transfer_reserve = receive.transfer_reserve,
    transfer_rows = receive.transfer_rows,
    transfer_seal = receive.transfer_seal,
    report = function(opts)
        return require('vshard.storage.status.report')(opts)
    end,
}

-- Their callers overlook a `nil, err`, so their refusals must be raised.
local RAISES =
    { bucket_test_send = true, bucket_test_gc = true, create_replicaset_recovery_point = true }

---@param name string
---@param ok boolean
---@param ... any
---@return any ...
local function answer(name, ok, ...)
    if ok then
        return ...
    elseif RAISES[name] then
        error((...), 0)
    end
    return nil, errors.make((...))
end

---@param name string
---@param ... any
---@return any ...
return function(name, ...)
    local command = commands[name] or error(('There is no command %s'):format(tostring(name)), 0)
    return answer(name, pcall(command, ...))
end
