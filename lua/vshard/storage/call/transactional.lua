-- `vshard.storage.transactional`: functions that are one transaction from beginning to end. A call
-- with a receipt can store the result of such a function in that same transaction.

local lookup = require('vshard.storage.lookup')
local private = require('vshard.host.private')

---@type table<function, true>
local marked =
    require('vshard.reload').keep('storage.transactional', setmetatable({}, { __mode = 'k' }))

local transactional = {}

---Whether a function's outcome lets its transaction commit.
---@param ok boolean
---@param result any
---@param err any
---@return boolean
function transactional.is_success(ok, result, err)
    return ok and (result ~= nil or err == nil)
end

---@param savepoint any Present if the transaction is the caller's.
---@param ok boolean
---@return any ...
local function finish(savepoint, ok, ...)
    local is_success = transactional.is_success(ok, ...)
    if not savepoint then
        (is_success and box.commit or box.rollback)()
    elseif not is_success then
        -- A transaction that has been aborted has no savepoints, and cannot commit either.
        pcall(box.rollback_to_savepoint, savepoint)
    end
    if not ok then
        error((...), 0)
    end
    return ...
end

---@param func function
---@return function
function transactional.wrap(func)
    if type(func) ~= 'function' then
        error('Usage: vshard.storage.transactional(func)', 0)
    end
    local function wrapped(...)
        local savepoint = box.is_in_txn() and box.savepoint() or box.begin()
        return finish(savepoint, pcall(func, ...))
    end
    marked[wrapped] = true
    return wrapped
end

---Whether a call of that name would run such a function.
---@param name string
---@return boolean
function transactional.is_named(name)
    local known, stored = lookup.follow_path(name), box.func[name]
    if known or stored and (stored.body or stored.language ~= 'LUA') then
        return marked[known] == true
    end
    local is_found, func = pcall(private.find_function, name)
    return is_found and marked[func] == true
end

return transactional
