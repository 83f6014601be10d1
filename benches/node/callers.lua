-- Fibers that make calls as fast as they can, and check every answer. By default they call
-- `app.answer`, through a router or through bare net.box.

local Meter = require('benches.node.meter')
local clock = require('clock')
local each = require('harness.cluster').each
local net_box = require('net.box')
local t = require('harness.test')

local callers = {}

local OPTIONS = { timeout = 30 }

-- A prime, so that successive calls go to buckets that are far apart.
local STRIDE = 7919

---@class bench.CallWork
---@field fibers integer
---@field bytes integer the size of the string argument
---@field map? boolean whether a call goes to every replicaset
---@field uris string[] of the masters
---@field caller? string `module.function` of benches/node/, which makes a `bench.Caller`
---@field rows integer for such a caller, like the next
---@field keys integer

---Makes a call, and says whether its answer was right.
---@alias bench.Caller fun(number: integer): boolean?, any

---The answer that each of `count` replicasets gave, or nil if they differ or one is missing.
---@param answers table<any, any[]>?
---@param count integer
---@return any
local function common_answer(answers, count)
    local common
    for _, results in pairs(answers or {}) do
        if common ~= nil and results[1] ~= common then
            return nil
        end
        common, count = results[1], count - 1
    end
    return count == 0 and common or nil
end

---@param work bench.CallWork
---@return bench.Caller
local function through_router(work)
    local router, buckets = vshard.router, vshard.router.bucket_count()
    local payload = string.rep('x', work.bytes)
    if work.map then
        return function(number)
            local answers, err = router.map_callrw('app.answer', { payload, number }, OPTIONS)
            return common_answer(answers, #work.uris) == #payload + number, err
        end
    end
    return function(number)
        local bucket = number * STRIDE % buckets + 1
        local answer, err = router.callrw(bucket, 'app.answer', { payload, number }, OPTIONS)
        return answer == #payload + number, err
    end
end

---@param work bench.CallWork
---@return bench.Caller
local function through_net_box(work)
    local connections, async, payload = {}, { is_async = true }, string.rep('x', work.bytes)
    for i, uri in ipairs(work.uris) do
        connections[i] = net_box.connect(uri)
    end
    if work.map then
        return function(number)
            local answers, args = {}, { payload, number }
            for i, connection in ipairs(connections) do
                answers[i] = connection:call('app.answer', args, async)
            end
            for i, future in ipairs(answers) do
                answers[i] = assert(future:wait_result(OPTIONS.timeout))
            end
            return common_answer(answers, #connections) == #payload + number
        end
    end
    return function(number)
        local connection = connections[number % #connections + 1]
        return connection:call('app.answer', { payload, number }, OPTIONS) == #payload + number
    end
end

---@type bench.Caller
local call

---@param side bench.Side
---@param work bench.CallWork
---@param seconds number
---@return bench.Reading
function callers.run(side, work, seconds)
    if work.caller and not call then
        local module, member = work.caller:match('(.+)%.(.+)')
        call = require('benches.node.' .. module)[member](work)
    end
    call = call or (side == 'net.box' and through_net_box or through_router)(work)
    local fibers = {}
    for i = 1, work.fibers do
        fibers[i] = i
    end
    local meter, last = Meter.start(seconds), 0
    each(fibers, function()
        local began = clock.monotonic()
        repeat
            local number = last + 1
            last = number
            local is_right, err = call(number)
            if not is_right then
                error('a wrong answer: ' .. t.show(err))
            end
            local now = clock.monotonic()
            meter:record(now - began)
            began = now
        until now > meter.deadline
    end)
    return meter:stop()
end

return callers
