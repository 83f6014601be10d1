-- A cond for the path of every call. It is signalled through FFI, so a loop that hands out replies
-- stays compiled, and its wait raises no error in a fiber that is cancelled.

local ffi = require('ffi')
local fiber = require('fiber')
local native = require('vshard.native')

-- Under names of their own, since declarations are shared by the whole process.
ffi.cdef([[
    void *vshard_cond_new(void) asm("fiber_cond_new");
    void vshard_cond_delete(void *) asm("fiber_cond_delete");
    void vshard_cond_broadcast(uintptr_t) asm("fiber_cond_broadcast");
]])

local C = ffi.C

---@class vshard.QuickCond: vshard.Cond
---@field key any What `host.wait` takes.
---@field private memory any
local QuickCond = require('vshard.reload').class('QuickCond')

---@param timeout number
---@return boolean
function QuickCond:wait(timeout)
    local deadline = native.wait(self.key, timeout)
    return fiber.clock() < deadline
end

function QuickCond:broadcast()
    C.vshard_cond_broadcast(self.key)
end

-- Every waiter checks its condition again, so waking more than one does no harm.
QuickCond.signal = QuickCond.broadcast

---@return vshard.QuickCond
return function()
    local memory = C.vshard_cond_new()
    assert(memory ~= nil, 'out of memory')
    local key = tonumber(ffi.cast('uintptr_t', memory))
    return setmetatable({ key = key, memory = ffi.gc(memory, C.vshard_cond_delete) }, QuickCond)
end
