-- A call that is under way, with the interface of a `net.box` future.

local errors = require('vshard.error')
local host = require('vshard.host')

---@class vshard.Future: vshard.Waiter
---@field link vshard.Link
---@field pushes any[][] Each in an array of its own, so that a null keeps its place.
---@field unwrap? function Takes the storage's own results off a routed call's.
---@field explain fun(future: vshard.Future, err: any): any Present with `unwrap`.
local Future = require('vshard.reload').class('Future')

---A future whose request has yet to be queued.
---@param link vshard.Link
---@param request vshard.Request
---@param cond? vshard.Cond One that several futures of one fiber share: making one is costly.
---@return vshard.Future
function Future.new(link, request, cond)
    return setmetatable({
        link = link,
        cond = cond or host.cond(),
        outcome = false,
        opts = request.opts,
        takes_result = false,
        pushes = {},
    }, Future)
end

---@param link vshard.Link
---@param request vshard.Request
---@param cond? vshard.Cond
---@return vshard.Future
function Future.start(link, request, cond)
    local future = Future.new(link, request, cond)
    link:start(future, request.func, request.args, request.bucket or 0, request.is_write == true)
    return future
end

---The error of a request that got no values.
---@param link vshard.Link
---@param outcome vshard.Outcome|false
---@param value any
---@return vshard.Error
function Future.error_of(link, outcome, value)
    if outcome == 'timed_out' then
        return errors.make(host.reply_timeout())
    elseif outcome == 'raised' then
        return errors.make(value)
    end
    return errors.no_connection(('Instance %s %s'):format(link.instance.label, value))
end

---A routed call's future gives error tables; any other, `box.error` objects like `net.box`.
---@private
---@param outcome vshard.Outcome|false
---@param value? any
---@return any
function Future:failure(outcome, value)
    if self.unwrap then
        return self:explain(Future.error_of(self.link, outcome, value))
    elseif not host.is_tarantool then
        return Future.error_of(self.link, outcome, value)
    elseif outcome == 'timed_out' then
        return host.reply_timeout()
    elseif host.is_box_error(value) then
        return value
    end
    local err = Future.error_of(self.link, outcome, value)
    return host.client_error(err.code, err.message)
end

---@return boolean
function Future:is_ready()
    return self.outcome ~= false
end

---The array of returned values, or `nil, err`.
---@return any, any
function Future:result()
    if not self.outcome then
        return nil, self:failure('raised', 'Response is not ready')
    elseif self.outcome ~= 'values' then
        return nil, self:failure(self.outcome, self.value)
    elseif self.unwrap then
        return self.unwrap(self.value, self)
    end
    return self.value
end

---Waits until the call has ended or has pushed more than `seen` messages.
---@param timeout? number
---@param seen number
---@return boolean
function Future:await(timeout, seen)
    timeout = host.lower(timeout) or host.FOREVER
    if type(timeout) ~= 'number' or (timeout < 0 and not self.unwrap) then
        error('Usage: future:wait_result(timeout), with a timeout of 0 or more', 3)
    end
    local deadline = host.clock() + math.min(timeout, host.FOREVER)
    while not self.outcome and #self.pushes <= seen do
        host.check_cancelled()
        if not self.cond:wait(math.max(deadline - host.clock(), 0)) then
            local has_news = self.outcome ~= false or #self.pushes > seen
            if not has_news and timeout > 0 then
                self.link:probe()
            end
            return has_news
        end
    end
    return true
end

---Like `result`, after waiting. A timeout leaves the call running.
---@param timeout? number
---@return any, any
function Future:wait_result(timeout)
    if self.unwrap and type(timeout) == 'number' and timeout < 0 and not self.outcome then
        return nil, errors.timeout()
    elseif not self:await(timeout, math.huge) then
        return nil, self:failure('timed_out')
    end
    return self:result()
end

---Drops the reply. The call itself still runs.
function Future:discard()
    if not self.outcome then
        self.link:abandon(self, false)
        self.outcome, self.value = 'raised', 'Response is discarded'
        self.cond:broadcast()
    end
end

---Iterates over the pushed messages and then the result. After an error the index is null.
---@param timeout? number For each step.
---@return function, nil, integer
function Future:pairs(timeout)
    local function step(_, index)
        if host.is_null(index) or (self.outcome and index > #self.pushes) then
            return nil
        elseif not self:await(timeout, index) then
            return host.NULL, self:failure('timed_out')
        elseif self.pushes[index + 1] then
            return index + 1, self.pushes[index + 1][1]
        end
        local values, err = self:result()
        if values == nil and self.outcome ~= 'values' then
            return host.NULL, err
        end
        return index + 1, values or { nil, err }
    end
    return step, nil, 0
end

---@return string
function Future:__tostring()
    return self.unwrap and 'vshard.net.box.request' or 'net.box.request'
end

---@return table
function Future:__serialize()
    return { is_ready = self:is_ready() }
end

return Future
