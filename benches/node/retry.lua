-- Writes that add to counters, with and without `retry`.

local Meter = require('benches.node.meter')
local clock = require('clock')
local each = require('harness.cluster').each
local fiber = require('fiber')

local retry = {}

local PLAIN, RETRY = { timeout = 1 }, { timeout = 1, retry = true }

---On a storage.
---@param is_sync? boolean
function retry.install(is_sync)
    function app.add(id)
        return box.space.kv:update(id, { { '+', 3, 1 } })[3]
    end
    app.add_as_one = vshard.storage.transactional and vshard.storage.transactional(app.add)
    for _, bucket in box.space._bucket:pairs() do
        box.space.kv:replace({ bucket.id, bucket.id, 0 })
    end
    if is_sync then
        box.ctl.promote()
        box.space.kv:alter({ is_sync = true })
    end
end

---On a storage.
---@return integer bytes What the receipts and their indexes take.
function retry.memory()
    local space = box.space._vshard_receipts
    return space:bsize() + space.index.pk:bsize() + space.index.expiry:bsize()
end

---@class bench.RetryWork
---@field func string
---@field has_retry boolean
---@field fibers integer
---@field rate? number By default, as fast as they can.

---@param work bench.RetryWork
---@param seconds number
---@return bench.Reading
function retry.run(work, seconds)
    local router, fibers, count = vshard.router, {}, 0
    local options, buckets = work.has_retry and RETRY or PLAIN, router.bucket_count()
    for i = 1, work.fibers do
        fibers[i] = i
    end
    local meter, started = Meter.start(seconds), clock.monotonic()
    each(fibers, function()
        repeat
            count = count + 1
            local id, began = count * 7919 % buckets + 1, clock.monotonic()
            assert(router.callrw(id, work.func, { id }, options))
            meter:record(clock.monotonic() - began)
            if work.rate then
                fiber.sleep(math.max(started + count / work.rate - clock.monotonic(), 0))
            end
        until clock.monotonic() > meter.deadline
    end)
    return meter:stop()
end

return retry
