-- Async writes to a replicaset whose master can be switched over. The caller has gone on with its
-- future, so a write that must wait for a lease, or that an old master has turned away, is sent by
-- a fiber here. Such writes wait in one queue for each replicaset, and so keep their order.

local Future = require('vshard.cluster.future')
local Lease = require('vshard.cluster.lease')
local choice = require('vshard.cluster.choice')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')

---It stands in for its future's cond, and so sees each outcome before the caller can.
---@class vshard.AsyncWrite
---@field private future vshard.Future
---@field private request vshard.Request
---@field private cond vshard.Cond
---@field private timeout number
---@field private attempts integer
---@field private failed_at? number When the first attempt failed. The timeout counts from then.
---@field private retry_at number
---@field private outcome? vshard.Outcome That of the last attempt, with `value`.
---@field private value any
---@field private next? vshard.AsyncWrite
local AsyncWrite = require('vshard.reload').class('AsyncWrite')

---The caller may change its tables as soon as it has the future.
---@param value any
---@param copies? table<table, table> Made only once a table is found inside another.
---@return any
local function snapshot(value, copies)
    if type(value) ~= 'table' or (host.is_opaque and host.is_opaque(value)) then
        return value
    end
    local copy = {}
    if copies then
        copies[value] = copy
    end
    for key, item in next, value do
        if type(item) == 'table' then
            copies = copies or { [value] = copy }
            item = copies[item] or snapshot(item, copies)
        end
        copy[key] = item
    end
    local meta = getmetatable(value)
    return type(meta) == 'table' and setmetatable(copy, meta) or copy
end

---@param values any Of `vshard.storage.call`.
---@return boolean
local function is_from_former_master(values)
    if type(values) == 'userdata' and host.wire.split_raw(values) ~= true then
        values = values:decode()
    end
    return type(values) == 'table'
        and host.is_null(values[1])
        and errors.name_of(values[2]) == 'NON_MASTER'
end

---Notes an attempt that has run nothing.
---@private
---@param outcome vshard.Outcome
---@param value any
function AsyncWrite:note_failure(outcome, value)
    self.outcome, self.value, self.attempts = outcome, value, self.attempts + 1
    local _, pause = native.retry('not_master', true, true, self.attempts)
    self.failed_at, self.retry_at = self.failed_at or host.clock(), host.clock() + pause
    self.future.link.instance.replicaset:recheck()
end

---@private
---@param link vshard.Link
function AsyncWrite:send(link)
    local future, request = self.future, self.request
    -- A call whose future has been discarded still runs.
    if future.outcome then
        Future.start(link, request):discard()
        return
    end
    future.link = link
    link:start(future, request.func, request.args, request.bucket or 0, true)
    if future.outcome then
        self.cond:broadcast()
    end
end

---Sends the write to the master, or fails it.
---@private
---@param replicaset vshard.Replicaset
---@param stalled_at? number Since when the writes ahead of it have found no master.
---@return boolean is_sent
function AsyncWrite:deliver(replicaset, stalled_at)
    local request = self.request
    self.failed_at, request.switchover_deadline = self.failed_at or stalled_at, nil
    while true do
        request.deadline = (self.failed_at or host.clock()) + self.timeout
        if self.retry_at > request.deadline then
            return false
        end
        replicaset:wait(self.retry_at)
        local link = choice.link(replicaset, request)
        if not link then
            return false
        end
        local outcome, reason
        if not request.instance then
            -- Like a request that has been sent, it waits for as long as its link lasts.
            outcome, reason = Lease.await(link, host.clock() + host.FOREVER)
        end
        if not outcome then
            self:send(link)
            return true
        end
        self:note_failure(outcome, reason)
    end
end

---@private
---@param replicaset vshard.Replicaset
function AsyncWrite.drain(replicaset)
    local stalled_at
    while replicaset.first_async_write do
        local self = replicaset.first_async_write --[[@as vshard.AsyncWrite]]
        local ok, is_sent = pcall(self.deliver, self, replicaset, stalled_at)
        local future = self.future
        if not (ok and is_sent) and not future.outcome then
            future.outcome, future.value =
                self.outcome or 'unsent', self.value or future.link.UNLEASED
            self.cond:broadcast()
        end
        stalled_at = not (ok and is_sent) and (self.failed_at or host.clock()) or nil
        replicaset.first_async_write, self.next = self.next, nil
    end
    replicaset.last_async_write = nil
    replicaset.changed:broadcast()
end

---@private
function AsyncWrite:enqueue()
    local replicaset = self.future.link.instance.replicaset
    local last = replicaset.last_async_write
    replicaset.last_async_write = self
    ---@diagnostic disable-next-line: assign-type-mismatch
    self.future.outcome, self.future.value, self.future.slot = false, nil, nil
    if last then
        last.next = self
    else
        replicaset.first_async_write = self
        host.spawn('vshard.async_write', AsyncWrite.drain, replicaset)
    end
end

---@param timeout number
---@return boolean
function AsyncWrite:wait(timeout)
    return self.cond:wait(timeout)
end

function AsyncWrite:broadcast()
    local future = self.future
    local outcome, value = future.outcome, future.value
    local was_recalled = outcome == 'unsent' and value == future.link.UNLEASED
    if
        was_recalled
        or outcome == 'values' and self.request.bucket and is_from_former_master(value)
    then
        self:note_failure(outcome --[[@as vshard.Outcome]], value)
        self:enqueue()
    else
        self.cond:broadcast()
    end
end

---Does not yield.
---@param link vshard.Link
---@param request vshard.Request
---@return vshard.Future
function AsyncWrite.start(link, request)
    local instance = link.instance
    if not (instance.replicaset.is_auto and instance.view.is_ours) then
        return Future.start(link, request)
    end
    Lease.request(link)
    local self = setmetatable({
        request = request,
        cond = host.cond(),
        timeout = math.max((request.switchover_deadline or request.deadline) - host.clock(), 0),
        attempts = 0,
        retry_at = 0,
    }, AsyncWrite)
    self.future = Future.new(link, request, self --[[@as vshard.Cond]])
    -- The storage checks its role for a routed call, and a call to one instance asks for no role.
    local may_leave = request.bucket or Lease.permits(link)
    if request.instance or may_leave and not instance.replicaset.last_async_write then
        link:start(self.future, request.func, request.args, request.bucket or 0, true)
        request.args = not self.future.outcome and snapshot(request.args) or nil
    else
        request.args = snapshot(request.args)
        self:enqueue()
    end
    return self.future
end

return AsyncWrite
