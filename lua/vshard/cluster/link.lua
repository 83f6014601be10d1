-- One connection for calls. The native link frames requests and splits replies; the fibers here
-- wait on its socket and wake the callers.

local host = require('vshard.host')
local native = require('vshard.native')

local wire, clock, wait_once = host.wire, host.clock, host.wait

-- What `wire.flush` and `wire.fill` return, and what `wire.deliver` does: see src/bindings/link.rs.
local BLOCKED, BROKEN = 1, 2
local NOTHING, RESULTS, PUSH, ERROR, TOO_DEEP, SHUTDOWN, GARBLED = 0, 1, 2, 3, 4, 5, 7

local MOST_IDLE_WAITERS = 4096
local NO_ARGS = {}

---How a request ended, and what its value is then.
---@alias vshard.Outcome
---| 'result' A routed call went well: its one result.
---| 'values' The array of returned values, or what the call's options made of it.
---| 'raised' The error that the server, or the codec here, raised.
---| 'unsent' The connection ended before the request had left: why.
---| 'lost' The connection ended after that: why.
---| 'timed_out'

---Whoever waits for one reply.
---@class vshard.Waiter
---@field cond vshard.Cond
---@field outcome vshard.Outcome|false
---@field value any
---@field opts? vshard.CallOptions
---@field takes_result boolean It accepts the outcome 'result'.
---@field pushes? any[] Present if it wants them.
---@field slot? integer
---@field key? any That of its cond, if it is one of `idle_waiters`.
---@field direct_write? boolean|'marked'
---@field has_receipt? boolean Its write may be sent again.

---@class vshard.Link
---@field instance vshard.Instance
---@field native any
---@field address any
---@field state 'connecting'|'open'|'closed'
---@field reason? string Why it closed.
---@field kind? vshard.PeerKind What runs at the other end, once a storage has asked.
---@field takes_tuples boolean Assumed until it opens: the native link then mends what is queued.
---@field is_silent? boolean A probe has gone unanswered.
---@field lease? vshard.Lease
---@field switchover? integer Once it has asked for a lease, the one that it reports on, or 0.
---@field private is_retired boolean
---@field private is_flush_due boolean
---@field private is_probing boolean
---@field private waiters table<integer, vshard.Waiter|false>
---@field private current vshard.Waiter|false The one whose reply is being decoded.
---@field private flush_cond vshard.Cond
---@field private descriptor integer
---@field private fibers integer
---@field private heard_at number
local Link = require('vshard.reload').class('Link')

-- Why a direct write was not sent, although the link is open.
Link.UNLEASED = 'has not confirmed that it is master'

-- The name that a routed write is sent under if it has a receipt: see router/once.lua.
Link.ONCE = 'vshard.storage._once'

---@type vshard.Waiter[]
local idle_waiters = {}
local idle_count = 0

---A link with no socket yet. Requests may be queued on it.
---@param instance vshard.Instance
---@return vshard.Link
function Link.new(instance)
    local handle = native.link()
    return setmetatable({
        instance = instance,
        native = handle,
        address = wire.address(handle),
        state = 'connecting',
        takes_tuples = wire.sends_tuples,
        is_retired = false,
        is_flush_due = false,
        is_probing = false,
        waiters = {},
        current = false,
        flush_cond = host.cond(),
        fibers = 0,
        heard_at = 0,
    }, Link)
end

---@param waiter vshard.Waiter
---@param outcome vshard.Outcome
---@param value any
local function complete(waiter, outcome, value)
    waiter.outcome, waiter.value = outcome, value
    waiter.cond:broadcast()
end

---@param waiter vshard.Waiter
local function take_push(waiter)
    local pushed = wire.values(waiter.opts)
    if type(pushed) == 'userdata' then
        local cursor = pushed:iterator()
        cursor:decode_array_header()
        pushed = { cursor:take() }
    elseif type(pushed) ~= 'table' then
        pushed = { pushed }
    end
    table.insert(waiter.pushes, pushed)
    waiter.cond:broadcast()
end

---Hands out the replies that have arrived. Returns false if they make no sense.
---@private
---@return boolean
function Link:dispatch()
    local waiters = self.waiters
    while true do
        local delivery, slot = wire.deliver(self)
        local waiter = delivery >= RESULTS and delivery <= TOO_DEEP and waiters[slot]
        if waiter and delivery ~= PUSH then
            waiters[slot], self.current = false, waiter
            if delivery == RESULTS then
                local is_simple, result = false, nil
                if waiter.takes_result then
                    is_simple, result = wire.routed_result()
                end
                if is_simple then
                    complete(waiter, 'result', result)
                else
                    complete(waiter, 'values', wire.values(waiter.opts))
                end
            elseif delivery == ERROR then
                complete(waiter, 'raised', wire.raised())
            else
                complete(waiter, 'raised', 'the reply is nested too deeply to be decoded')
            end
        elseif waiter and waiter.pushes then
            self.current = false
            take_push(waiter)
        elseif delivery == NOTHING or delivery == GARBLED then
            self.current = false
            return delivery == NOTHING
        elseif delivery == SHUTDOWN then
            self.instance:note_shutdown(self)
        elseif self.native:needs_flush() then
            self:request_flush()
        end
    end
end

---@private
function Link:read_replies()
    while self.state == 'open' do
        host.iowait(self.descriptor, 'R', host.FOREVER)
        host.check_cancelled()
        if wire.fill(self) == BROKEN then
            return
        end
        self.heard_at = clock()
        local ok, is_sound = pcall(self.dispatch, self)
        while not ok do
            -- A value that this host cannot decode fails its own call, and no other.
            if self.current then
                complete(self.current, 'raised', is_sound)
            end
            ok, is_sound = pcall(self.dispatch, self)
        end
        if not is_sound then
            return
        end
        local net_box = self.instance.net_box
        if net_box then
            net_box:note_schema(self.native:schema_version())
        end
        self:close_if_drained()
    end
end

---@private
function Link:write_requests()
    while self.state == 'open' do
        if self.lease then
            self.lease:check()
        end
        local progress = wire.flush(self)
        if progress == BLOCKED then
            self.is_flush_due = true
            host.iowait(self.descriptor, 'W', host.FOREVER)
        elseif progress == BROKEN then
            -- The reader closes the link, after the replies that came before the break.
            self.native:shut_down('')
            self.flush_cond:wait(host.FOREVER)
        else
            self.is_flush_due = false
            self.flush_cond:wait(host.FOREVER)
        end
        host.check_cancelled()
    end
end

---The writer runs after the fibers that are ready now, so their requests leave together.
---@private
function Link:request_flush()
    if not self.is_flush_due then
        self.is_flush_due = true
        self.flush_cond:signal()
    end
end

---@private
---@param work fun(self: vshard.Link)
function Link:serve(work)
    local ok, err = pcall(work, self)
    local reason = ok and 'was closed' or 'was cut off: ' .. tostring(err)
    self:close(self.native:failure() or reason)
    -- The descriptor is closed only when no fiber can be waiting on it.
    self.fibers = self.fibers - 1
    if self.fibers == 0 then
        self.native:close()
    end
end

---@param connection any From the runtime's news.
function Link:open(connection)
    local descriptor, takes_tuples = self.native:attach(connection, wire.hears_shutdown)
    self.descriptor, self.takes_tuples = descriptor, self.takes_tuples and takes_tuples
    if self.state == 'closed' then
        return self.native:close()
    end
    self.state, self.fibers = 'open', 2
    host.spawn('vshard.link.writer', self.serve, self, self.write_requests)
    host.spawn('vshard.link.reader', self.serve, self, self.read_replies)
    self:close_if_drained()
end

---Fails every request in flight, and tells each whether it had left.
---@param reason string It follows the instance's name in a sentence.
function Link:close(reason)
    if self.state == 'closed' then
        return
    end
    self.state, self.reason = 'closed', reason
    self.native:shut_down(reason)
    for slot, waiter in pairs(self.waiters) do
        if waiter then
            complete(waiter, self.native:has_left(slot) and 'lost' or 'unsent', reason)
        end
    end
    self.waiters = {}
    self.flush_cond:signal()
    self.instance:forget_link(self, reason)
end

---@private
function Link:close_if_drained()
    if self.is_retired and self.native:in_flight() == 0 then
        self:close('is not in use any more')
    end
end

---Closes the link once the requests in flight have ended.
function Link:retire()
    self.is_retired = true
    self:close_if_drained()
end

---@private
---@param waiter vshard.Waiter
---@param slot? integer
---@param detail any Whether a flush is needed, or why there is no slot.
function Link:enrol(waiter, slot, detail)
    if slot then
        self.waiters[slot], waiter.slot = waiter, slot
        if detail then
            self:request_flush()
        end
    else
        waiter.outcome, waiter.value = 'raised', detail
    end
end

---Queues a call whose reply will complete `waiter`.
---@param waiter vshard.Waiter
---@param func string
---@param args any A table, or for a direct call an array that is already encoded.
---@param bucket integer 0 for a direct call.
---@param is_write boolean
function Link:start(waiter, func, args, bucket, is_write)
    waiter.direct_write, waiter.has_receipt = is_write and bucket == 0, func == Link.ONCE
    if self.state == 'closed' then
        waiter.outcome, waiter.value = 'unsent', self.reason
    elseif bucket == 0 and type(args) == 'string' then
        local slot, reason = self.native:send(func, args, 0, false)
        self:enrol(waiter, slot, reason or true)
    else
        self:enrol(waiter, wire.send(self, func, args == nil and NO_ARGS or args, bucket, is_write))
    end
end

---Takes back the direct writes of which nothing has left.
function Link:recall_direct_writes()
    local recalled = {}
    for slot, waiter in pairs(self.waiters) do
        local place = waiter and waiter.direct_write and self.native:place_in_queue(slot)
        if place then
            table.insert(recalled, { place = place, waiter = waiter })
        end
    end
    table.sort(recalled, function(a, b)
        return a.place < b.place
    end)
    for _, entry in ipairs(recalled) do
        self:abandon(entry.waiter, true)
        complete(entry.waiter, 'unsent', Link.UNLEASED)
    end
end

---Stops waiting for the writes that have receipts, so that they can go to another master.
---@param reason string
function Link:give_up_repeatable(reason)
    for _, waiter in pairs(self.waiters) do
        if waiter and waiter.has_receipt then
            self:abandon(waiter, true)
            complete(waiter, 'lost', reason)
        end
    end
end

---Marks the direct writes that are in flight now.
---@param number integer Of the switchover that waits for them.
function Link:mark_direct_writes(number)
    self.switchover = number
    for _, waiter in pairs(self.waiters) do
        if waiter and waiter.direct_write then
            waiter.direct_write = 'marked'
        end
    end
end

---@return boolean
function Link:has_marked_writes()
    for _, waiter in pairs(self.waiters) do
        if waiter and waiter.direct_write == 'marked' then
            return true
        end
    end
    return false
end

---Stops waiting for a reply.
---@param waiter vshard.Waiter
---@param should_withdraw boolean Also keep the request from leaving, if it has not.
function Link:abandon(waiter, should_withdraw)
    if self.waiters[waiter.slot] == waiter then
        self.waiters[waiter.slot] = false
        if should_withdraw then
            self.native:withdraw(waiter.slot)
        else
            self.native:release(waiter.slot)
        end
        self:close_if_drained()
    end
end

---Runs `wait(waiter, ...)`. If that raises an error, as it does in a fiber that is cancelled, the
---request is withdrawn.
---@param waiter vshard.Waiter
---@param wait function
---@param ... any
function Link:guard(waiter, wait, ...)
    local ok, err = pcall(wait, waiter, ...)
    if not ok then
        self:abandon(waiter, true)
        error(err, 0)
    end
end

---Makes a call and waits for its outcome. It leaves no garbage but the result.
---@param func string
---@param args any
---@param bucket integer
---@param is_write boolean
---@param timeout number From 0 to `host.FOREVER`.
---@param has_receipt? boolean It carries a write that has one, under another name than `ONCE`.
---@return vshard.Outcome, any
function Link:call(func, args, bucket, is_write, timeout, has_receipt)
    local waiter = idle_waiters[idle_count]
    if waiter then
        idle_waiters[idle_count], idle_count = nil, idle_count - 1
    else
        local cond = host.quick_cond()
        waiter =
            { cond = cond, key = cond.key, outcome = false, value = false, takes_result = false }
    end
    waiter.takes_result = bucket ~= 0
    self:start(waiter, func, args, bucket, is_write)
    if has_receipt then
        waiter.has_receipt = true
    end
    if not waiter.outcome then
        local deadline = wait_once(waiter.key, timeout)
        if not waiter.outcome then
            self:wait_on(waiter, deadline)
        end
    end
    local outcome = waiter.outcome --[[@as vshard.Outcome]]
    local value = waiter.value
    if idle_count < MOST_IDLE_WAITERS then
        waiter.outcome, waiter.value = false, false
        idle_count = idle_count + 1
        idle_waiters[idle_count] = waiter
    end
    return outcome, value
end

---@param waiter vshard.Waiter
---@param deadline number
local function await_outcome(waiter, deadline)
    -- On old Tarantools a cancelled wait looks like any early wakeup.
    host.check_cancelled()
    while not waiter.outcome and clock() < deadline do
        waiter.cond:wait(deadline - clock())
        host.check_cancelled()
    end
end

---Waits out early wakeups, and gives the request up at the deadline, or if this fiber is cancelled.
---@param waiter vshard.Waiter
---@param deadline number
function Link:wait_on(waiter, deadline)
    if not waiter.outcome then
        self:guard(waiter, await_outcome, deadline)
    end
    if not waiter.outcome then
        self:abandon(waiter, true)
        waiter.outcome, waiter.value = 'timed_out', nil
        self:probe()
    end
end

---After a timeout: finds out whether this connection alone has gone dead, as one that a
---firewall has forgotten does, while the monitor's own is well.
function Link:probe()
    if self.is_probing or self.is_silent or self.state ~= 'open' then
        return
    end
    self.is_probing = true
    local timeout = self.instance.replicaset.cluster.config.options.failover.ping_timeout
    host.spawn('vshard.link.probe', function()
        local started, waiter = clock(), { cond = host.cond(), outcome = false }
        if self.state == 'open' then
            self:enrol(waiter, self.native:ping(), true)
            self:wait_on(waiter, started + math.min(timeout, host.FOREVER))
        end
        if waiter.outcome == 'timed_out' and self.heard_at <= started then
            self.is_silent = true
            self.instance:forget_link(self, 'stopped answering')
        end
        self.is_probing = false
    end)
end

return Link
