-- `vshard.rebalancer.plan`, which needs no cluster.

local plan = require('vshard.rebalancer').plan
local sketch = require('harness.sketch')
local t = require('harness.test')

local a, b, c = sketch.id('a'), sketch.id('b'), sketch.id('c')

local function three()
    return sketch.config('a(auto): a1 | b(auto): b1 | c(auto): c1', { bucket_count = 300 })
end

t.test('a new replicaset gets its share from each of the others', function()
    local result = plan(three(), { [a] = 150, [b] = 150ULL })
    t.eq(result.ideal, { [a] = 100, [b] = 100, [c] = 100 })
    t.eq(result.moves, { { from = a, to = c, count = 50 }, { from = b, to = c, count = 50 } })
end)

t.test('a drain leaves pinned buckets, and a locked replicaset is left alone', function()
    local config, sections = three()
    sections.a.weight, sections.c.lock = 0, true
    local result = plan(config, { [a] = { buckets = 100, pinned = 3 }, [b] = 100, [c] = 100 })
    t.eq(result.moves, { { from = a, to = b, count = 97 } })
end)

t.test('nothing moves while the disbalance is within the threshold', function()
    local config, counts = three(), { [a] = 105, [b] = 95, [c] = 100 }
    config.rebalancer_disbalance_threshold = 5
    t.eq(plan(config, counts).moves, {})
    config.rebalancer_disbalance_threshold = 4
    t.eq(plan(config, counts).moves, { { from = a, to = b, count = 5 } })
end)

t.test('counts that cannot be of this cluster are refused', function()
    t.throws('add up to 299, but bucket_count is 300', plan, three(), { [a] = 299 })
    t.throws('gone holds buckets but is not in the config', plan, three(), { gone = 300 })
    t.throws('must be a whole number', plan, three(), { [a] = 299.5, [b] = 0.5 })
    t.throws('must be a whole number', plan, three(), { [a] = { buckets = 300, pinned = 301 } })
    t.throws('Usage', plan, (three()))
end)
