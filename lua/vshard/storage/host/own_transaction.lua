-- A transaction that changes the module's own records. With elections it is synchronous, since a
-- deposed leader with an asynchronous change that nobody has seen cannot rejoin.

local atomic = require('vshard.storage.bucket.atomic')

local HAS_SYNC_TRANSACTIONS = not (_TARANTOOL:find('^2%.') or _TARANTOOL:find('^3%.0%.'))

---@param job function
return function(job)
    local is_sync = HAS_SYNC_TRANSACTIONS and box.cfg.election_mode ~= 'off'
    atomic(job, is_sync and { is_sync = true } or nil)
end
