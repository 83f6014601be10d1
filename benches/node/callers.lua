-- Fibers that call `app.answer` as fast as they can, through a router or through bare net.box,
-- and check every answer.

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

---@alias bench.Caller fun(args: table, number: integer): any, any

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
    if work.map then
        return function(args)
            local answers, err = router.map_callrw('app.answer', args, OPTIONS)
            return common_answer(answers, #work.uris), err
        end
    end
    return function(args, number)
        return router.callrw(number * STRIDE % buckets + 1, 'app.answer', args, OPTIONS)
    end
end

---@param work bench.CallWork
---@return bench.Caller
local function through_net_box(work)
    local connections, async = {}, { is_async = true }
    for i, uri in ipairs(work.uris) do
        connections[i] = net_box.connect(uri)
    end
    if work.map then
        return function(args)
            local answers = {}
            for i, connection in ipairs(connections) do
                answers[i] = connection:call('app.answer', args, async)
            end
            for i, future in ipairs(answers) do
                answers[i] = assert(future:wait_result(OPTIONS.timeout))
            end
            return common_answer(answers, #connections)
        end
    end
    return function(args, number)
        return connections[number % #connections + 1]:call('app.answer', args, OPTIONS)
    end
end

---@type bench.Caller
local call

---@param side bench.Side
---@param work bench.CallWork
---@param seconds number
---@return bench.Reading
function callers.run(side, work, seconds)
    call = call or (side == 'net.box' and through_net_box or through_router)(work)
    local payload = string.rep('x', work.bytes)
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
            local answer, err = call({ payload, number }, number)
            if answer ~= #payload + number then
                error(('a wrong answer: %s, %s'):format(t.show(answer), t.show(err)))
            end
            local now = clock.monotonic()
            meter:record(now - began)
            began = now
        until now > meter.deadline
    end)
    return meter:stop()
end

return callers
