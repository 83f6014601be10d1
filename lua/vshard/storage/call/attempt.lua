-- One run of a function whose writes must commit together with a receipt.
--
-- A function that is known to be one transaction runs inside ours, so its receipt has its result.
-- Any other gets its receipt from a trigger, in the first transaction that it commits, and its
-- result is added afterwards.

local errors = require('vshard.error')
local fiber = require('fiber')
local host = require('vshard.host')
local invoke = require('vshard.storage.invoke')
local lookup = require('vshard.storage.lookup')
local msgpack = require('msgpack')
local native = require('vshard.native')
local receipt_spaces = require('vshard.storage.bucket.rows.receipt_spaces')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local state = require('vshard.storage.state')
local transactional = require('vshard.storage.call.transactional')

local box, NULL = box, box.NULL
local MEMTX, VINYL = receipt_spaces.MEMTX, receipt_spaces.VINYL

local ADMIN = 1
local EVENT, TRIGGER = 'box.before_commit', 'vshard.receipts'
-- Every transaction pays for the trigger, so it is removed after this many seconds without use.
local TRIGGER_TIME = 1

---@class vshard.Attempt
---@field row any[] The receipt.
---@field epoch integer That in which it was admitted.
---@field space? any Where it has been written.
---@field is_confirmed boolean It has been committed.
---@field is_in_doubt boolean It has met another, or has been written and is not confirmed.
---@field is_committing boolean The transaction is ours, and has the receipt.

local shared = require('vshard.reload').keep('storage.attempts', {
    ---@type table<integer, vshard.Attempt> By fiber.
    attempts = {},
    has_trigger = false,
    is_used = false,
    -- The space that took the last receipt.
    likely = MEMTX,
})
local attempts = shared.attempts

local attempt = {}

---Whether the receipt can be added to a function's own transaction.
attempt.HAS_TRIGGER = not _TARANTOOL:find('^2%.')

---Whether a function has raised an error or returned one.
---@param ok boolean
---@param first any
---@param second any
---@return boolean
function attempt.has_failed(ok, first, second)
    return not ok or (first == nil or first == false) and second ~= nil
end

---@param space any
---@param method string
---@param ... any
---@return boolean ok, any err
local function write(space, method, ...)
    if box.session.euid() == ADMIN then
        return pcall(space[method], space, ...)
    end
    return pcall(box.session.su, ADMIN, space[method], space, ...)
end

---@param err any
---@return boolean
local function is_other_engine(err)
    return err.code == box.error.CROSS_ENGINE_TRANSACTION or err.name == 'MVCC_UNAVAILABLE'
end

---Adds the receipt to the running transaction, or raises an error.
---@param self vshard.Attempt
---@param name string The space to try first.
local function add_receipt(self, name)
    -- Another master may have run the call meanwhile, so long ago that its receipt has expired.
    if state.epoch ~= self.epoch then
        error(select(2, state.core:not_master()), 0)
    end
    local method, space = self.space and 'replace' or 'insert', box.space[name] or box.space[MEMTX]
    local ok, err = write(space, method, self.row)
    if not ok and is_other_engine(err) and box.space[VINYL] then
        space = box.space[space.name == MEMTX and VINYL or MEMTX]
        ok, err = write(space, method, self.row)
    end
    if not ok then
        self.is_in_doubt = self.is_in_doubt or err.code == box.error.TUPLE_FOUND
        error(err, 0)
    end
    self.space, self.is_in_doubt, shared.likely = space, true, space.name
end

---A function's notes to itself, and the ids that it draws, are not yet its effect.
---@param space any
---@return boolean
local function is_scratch(space)
    return space.id == box.schema.SEQUENCE_DATA_ID
        or (space.temporary or space.is_local) and not shard_index.find(space)
end

---@param statements fun(): function, any, any
function shared.before_commit(statements)
    local self = attempts[fiber.id()]
    if not self or self.is_confirmed or self.is_committing then
        return
    end
    for _, _, _, space_id in statements() do
        local space = box.space[space_id]
        if not (space and is_scratch(space)) then
            add_receipt(self, space and space.engine == 'vinyl' and VINYL or MEMTX)
            box.on_commit(function()
                self.is_confirmed, self.is_in_doubt = true, false
            end)
            return
        end
    end
end

local function keep_trigger()
    local registry = require('trigger')
    registry.set(EVENT, TRIGGER, function(statements)
        shared.before_commit(statements)
    end)
    shared.has_trigger = true
    host.spawn('vshard.receipts', function()
        while shared.is_used or next(attempts) do
            shared.is_used = false
            fiber.sleep(TRIGGER_TIME)
        end
        shared.has_trigger = false
        registry.del(EVENT, TRIGGER)
    end)
end

---@param value any
---@return any
local function or_null(value)
    if value == nil then
        return NULL
    end
    return value
end

---@param ok boolean
---@return string? result Nil if it cannot be kept.
local function encode(ok, first, second, third)
    local values = { ok, or_null(first), or_null(second), or_null(third) }
    local is_encoded, bytes = pcall(msgpack.encode, values)
    return is_encoded and #bytes <= native.RESULT_BYTES and bytes or nil
end

---@param self vshard.Attempt
---@param result? string
local function commit(self, result)
    self.row[5], self.is_committing = result, true
    add_receipt(self, shared.likely)
    box.commit()
    self.is_confirmed, self.is_in_doubt = true, false
end

---@param self vshard.Attempt
---@param name string
---@param args any
---@param keeps_tuples? boolean
---@return boolean, any, any, any
local function run_inside(self, name, args, keeps_tuples)
    -- What `invoke` would read first must not bind the transaction to memtx.
    if box.func[name] then
        lookup.is_only_registered(box.func[name])
    end
    box.begin()
    local ok, first, second, third = invoke(name, args, keeps_tuples)
    if transactional.is_success(ok, first, second) then
        local is_committed, err = pcall(commit, self, encode(ok, first, second, third))
        if not is_committed then
            ok, first, second, third = false, errors.make(err), nil, nil
        end
    end
    box.rollback()
    return ok, first, second, third
end

---If this fails, a repeat learns that the result was not kept.
---@param self vshard.Attempt
---@param result string
local function add_result(self, result)
    write(self.space, 'update', { self.row[1], self.row[2] }, { { '=', 5, result } })
end

---@param self vshard.Attempt
---@param name string
---@param args any
---@param keeps_tuples? boolean
---@return boolean, any, any, any
local function run_freely(self, name, args, keeps_tuples)
    local ok, first, second, third = invoke(name, args, keeps_tuples)
    if box.is_in_txn() then
        box.rollback()
        ok, first, second, third = false, errors.make(box.error.new(box.error.FUNCTION_TX_ACTIVE))
    end
    self.is_committing = true
    -- An error may be about the commit, which can still succeed, so it is no result to keep.
    local is_final = self.is_confirmed or not attempt.has_failed(ok, first, second)
    local result = self.space and is_final and encode(ok, first, second, third)
    -- Only a key is repeated once its answer has arrived, so no other call waits for this commit.
    -- On memtx it is queued before the new fiber first yields, and so while the bucket is held.
    if result and self.is_confirmed and self.row[4] == '' and self.space.engine == 'memtx' then
        fiber.create(add_result, self, result)
    elseif result then
        add_result(self, result)
    end
    return ok, first, second, third
end

---Gives a receipt to a call that has committed nothing.
---@param self vshard.Attempt
---@param result? string
local function commit_alone(self, result)
    box.begin()
    local ok, err = pcall(commit, self, result)
    box.rollback()
    if not ok then
        error(err, 0)
    end
end

---Returns what `invoke` does, after the attempt.
---@param row any[] The receipt, with no result.
---@param epoch integer
---@param is_one_transaction boolean
---@param is_followed boolean It must not run again after the next call has, even if it fails.
---@param name string
---@param args any
---@param keeps_tuples? boolean
---@return vshard.Attempt, boolean, any, any, any
function attempt.run(row, epoch, is_one_transaction, is_followed, name, args, keeps_tuples)
    local self = {
        row = row,
        epoch = epoch,
        is_confirmed = false,
        is_in_doubt = false,
        is_committing = false,
    }
    local id = fiber.id()
    attempts[id], shared.is_used = self, true
    if attempt.HAS_TRIGGER and not shared.has_trigger then
        keep_trigger()
    end
    local run = is_one_transaction and run_inside or run_freely
    local has_returned, ok, first, second, third = pcall(run, self, name, args, keeps_tuples)
    attempts[id] = nil
    if not has_returned then
        return self, false, errors.make(ok)
    elseif is_followed and not (self.space or self.is_in_doubt) then
        local is_kept, err = pcall(commit_alone, self, encode(ok, first, second, third))
        if not is_kept then
            self.is_in_doubt = true
            return self, false, errors.make(err)
        end
    end
    return self, ok, first, second, third
end

return attempt
