-- A routed write with `retry` or an idempotency key, under its bucket's reference.
-- src/storage/receipts says whether it runs or is answered from its receipt.

local attempt = require('vshard.storage.call.attempt')
local crud_write = require('vshard.compat.crud.write')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local fiber = require('fiber')
local msgpack = require('msgpack')
local native = require('vshard.native')
local receipt_spaces = require('vshard.storage.bucket.rows.receipt_spaces')
local schema = require('vshard.storage.bucket.rows.schema')
local state = require('vshard.storage.state')
local transactional = require('vshard.storage.call.transactional')

-- Room for what a router puts before a user's key.
local MOST_KEY_BYTES = native.KEY_BYTES + 16

local NO_ARGS = {}

---The mark of the schema for which the spaces are known to be there.
local prepared_for

local function prepare()
    local mark, names = schema.mark_of_all(), { receipt_spaces.MEMTX }
    for _, space in pairs(box.space) do
        names[2] = space.engine == 'vinyl' and receipt_spaces.VINYL or names[2]
    end
    local _, err = driver.finish(state.core:prepare_receipts(names))
    if err then
        error(err, 0)
    end
    prepared_for = mark
end

---@param bucket integer
---@param key string
---@param deadline number
---@param lifetime number
---@param digest string
---@return number? expires_at, string? result Of an earlier attempt. With neither, it raises.
local function admit(bucket, key, deadline, lifetime, digest)
    local core = state.core
    local expires_at = core:try_admit(bucket, key, deadline, lifetime, fiber.time())
    if expires_at then
        local ok, row = pcall(receipt_spaces.find, bucket, key)
        if ok and not row then
            return expires_at
        end
        core:leave(bucket, key, false)
    end
    local admission, err = driver.run(core:admit(bucket, key, deadline, lifetime, digest))
    if not admission then
        error(err, 0)
    end
    return admission.run, admission['repeat']
end

---As master, an instance of another release would move a bucket and leave its receipts behind.
---@return vshard.Error?
local function check_peers()
    for _, other in pairs(state.replicaset.instances) do
        if other.lacks_receipts and not other:is_anonymous() then
            local reason = 'instance %s runs a release that keeps no receipts'
            return errors.new('RETRY_REFUSED', reason:format(other.label))
        end
    end
end

---@param bucket integer
---@param call any[] The key, the deadline, the key's lifetime, the function and its arguments. A
---batch adds whether a later call of it depends on this one.
---@param keeps_tuples? boolean
---@return boolean?, any, any, any
local function serve(bucket, call, keeps_tuples)
    local key, deadline, lifetime, name, args = call[1], call[2], call[3], call[4], call[5]
    local has_times = type(deadline) == 'number' and type(lifetime) == 'number'
    if
        type(key) ~= 'string'
        or #key > MOST_KEY_BYTES
        or type(name) ~= 'string'
        or not has_times
    then
        error('Usage: a call with a receipt is {key, deadline, lifetime, func, args}', 0)
    end
    local is_one_transaction = crud_write.prepare(name, args) or transactional.is_named(name)
    if not (is_one_transaction or attempt.HAS_TRIGGER) then
        local reason = 'before Tarantool 3, only a function from vshard.storage.transactional '
            .. 'can have a receipt'
        return false, errors.new('RETRY_REFUSED', reason)
    elseif prepared_for ~= schema.mark_of_all() then
        prepare()
    end
    local digest = lifetime > 0 and native.digest_call(msgpack.encode({ name, args or NO_ARGS }))
    local epoch, expires_at, result =
        state.epoch, admit(bucket, key, deadline, lifetime, digest or '')
    if result then
        local values = msgpack.decode(result) --[[@as any[] ]]
        return values[1], values[2], values[3], values[4]
    end
    local refusal = check_peers()
    if refusal then
        state.core:leave(bucket, key, false)
        return false, refusal
    end
    local row = {
        bucket,
        key,
        math.ceil(expires_at --[[@as number]]),
        digest or '',
    }
    local run, ok, first, second, third =
        attempt.run(row, epoch, is_one_transaction, call[6] == true, name, args, keeps_tuples)
    state.core:leave(bucket, key, run.is_in_doubt)
    if run.is_confirmed then
        return ok, first, second, third
    end
    -- The function may have caught the error of its commit, or of writing on a former master.
    local is_deposed = state.epoch ~= epoch or box.info.ro
    local has_failed = attempt.has_failed(ok, first, second)
    if run.is_in_doubt and (is_deposed or has_failed or not run.space) then
        local cause = ok and 'its commit was not confirmed' or errors.describe(first)
        return nil, errors.new('OUTCOME_UNKNOWN', cause)
    elseif is_deposed then
        return state.core:not_master()
    end
    return ok, first, second, third
end

---@param epoch integer
---@param has_returned boolean
---@param ... any
---@return boolean?, any, any, any
local function conclude(epoch, has_returned, ...)
    if has_returned then
        return ...
    end
    local err = errors.make((...))
    if errors.name_of(err) == 'OUTCOME_UNKNOWN' then
        return nil, err
    elseif not errors.name_of(err) and (state.epoch ~= epoch or box.info.ro) then
        return state.core:not_master()
    end
    return false, err
end

---Returns what `vshard.storage.call` does. It raises no error.
---@param bucket integer
---@param call any
---@param keeps_tuples? boolean
---@return boolean?, any, any, any
return function(bucket, call, keeps_tuples)
    return conclude(state.epoch, pcall(serve, bucket, call, keeps_tuples))
end
