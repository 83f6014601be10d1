-- `vshard.rebalancer.select`, which says where the rebalancer runs and needs no cluster.

local sketch = require('harness.sketch')
local t = require('harness.test')
local vshard = require('vshard')

local NOWHERE = ''

-- `masters` names the current masters. `place` is an instance, a replicaset whose master is not
-- known yet, or NOWHERE.
local function check(text, mode, masters, place)
    local current
    for name in masters:gmatch('%S+') do
        current = current or {}
        current[sketch.id(name:sub(1, 1))] = sketch.id(name)
    end
    local choice =
        vshard.rebalancer.select(sketch.config(text, { rebalancer_mode = mode }), current)
    local note = ('%s, mode %s, masters %s'):format(text, mode, masters)
    t.eq(choice.replicaset, #place > 0 and sketch.id(place:sub(1, 1)) or nil, note)
    t.eq(choice.instance, #place > 1 and sketch.id(place) or nil, note)
    t.eq({ type(choice.replicaset) == 'cdata', type(choice.instance) == 'cdata' }, { false, false })
    t.ok(choice.reason:find('%a'), note)
end

-- Each row is {config, masters, place}.
local function rule(sentence, modes, rows)
    t.test(sentence, function()
        for _, mode in ipairs(modes) do
            for _, row in ipairs(rows) do
                check(row[1], mode ~= 'default' and mode or nil, row[2], row[3])
            end
        end
    end)
end

rule('true on an instance puts it there, master or replica', { 'default', 'auto', 'manual' }, {
    { 'a: a1(master) | b: b1(master,yes) b2', '', 'b1' },
    { 'a: a1(master) | b: b1(master) b2(yes)', '', 'b2' },
    { 'a: a1(master) | b: b1 b2(yes)', '', 'b2' },
    { 'a: a1(master) | b(auto): b1 b2(yes)', '', 'b2' },
    { 'a: a1(master) | b(auto): b1 b2(yes)', 'b1', 'b2' },
    { 'a(no): a1(master,no) | b: b1(master,no) b2(yes)', '', 'b2' },
})

rule('true on a replicaset puts it on its master, fixed or auto', { 'default', 'auto', 'manual' }, {
    { 'a: a1(master) | b(yes): b1 b2(master)', '', 'b2' },
    { 'a: a1(master) | b(auto,yes): b1 b2', 'b1', 'b1' },
    { 'a: a1(master) | b(auto,yes): b1 b2', 'b2', 'b2' },
    { 'a: a1(master) | b(auto,yes): b1 b2', '', 'b' },
})

rule('a true that cannot be obeyed falls back to nobody else', { 'auto', 'manual' }, {
    { 'a: a1(master) | b(yes): b1(master,no) b2', '', NOWHERE },
    { 'a: a1(master) | b(auto,yes): b1(no) b2', 'b1', NOWHERE },
    { 'a: a1(master) | b(yes): b1 b2', '', NOWHERE },
})

rule('with no true it is the fixed master with the lowest id', { 'default', 'auto' }, {
    { 'a: a1(master) a2 | b: b1(master) b2', '', 'a1' },
    { 'a: a1 a2(master) | b: b1(master) b2', '', 'a2' },
    { 'a: a1 a2 | b: b1 b2(master)', '', 'b2' },
    { 'a(auto): a1 a2 | b: b1(master) b2', 'a1', 'b1' },
})

rule('with no fixed master it is the master of the lowest auto replicaset', { 'default', 'auto' }, {
    { 'a(auto): a1 a2 | b(auto): b1 b2', 'a2 b1', 'a2' },
    { 'a(auto): a1 a2 | b(auto): b1 b2', '', 'a' },
    { 'a(auto): a1 a2 | b(auto): b1 b2', 'b1', 'a' },
    { 'a: a1 a2 | b(auto): b1 b2', 'b2', 'b2' },
})

rule('false passes the choice to the next eligible master', { 'default', 'auto' }, {
    { 'a: a1(master,no) a2 | b: b1(master)', '', 'b1' },
    { 'a(no): a1(master) a2 | b: b1(master)', '', 'b1' },
    { 'a: a1(master,no) | b(auto): b1 b2', 'b2', 'b2' },
    { 'a(auto,no): a1 a2 | b(auto): b1 b2', 'a1 b1', 'b1' },
    { 'a(auto): a1(no) a2 | b(auto): b1 b2', 'a1 b2', 'b2' },
    { 'a(auto): a1(no) a2 | b(auto): b1 b2', 'a2 b2', 'a2' },
    { 'a(auto): a1(no) a2 | b(auto): b1(no) | c(auto): c1', 'a1 b1 c1', 'c1' },
    { 'a(no): a1(master) | b: b1(master,no) b2', '', NOWHERE },
    { 'a(auto): a1(no) a2 | b(auto,no): b1', 'a1 b1', NOWHERE },
})

rule('in manual mode it runs nowhere without a true', { 'manual' }, {
    { 'a: a1(master) a2 | b(auto): b1 b2', 'b1', NOWHERE },
    { 'a(no): a1(master) | b: b1(master)', '', NOWHERE },
})

rule('when off it runs nowhere, whatever the flags', { 'off' }, {
    { 'a: a1(master) a2', '', NOWHERE },
    { 'a: a1(master) a2(yes)', '', NOWHERE },
    { 'a(auto,yes): a1 a2', 'a1', NOWHERE },
})

t.test("the instance's id decides among fixed masters, the replicaset's among auto ones", function()
    local function named(master, flag)
        local function replicaset(instance, port)
            return { master = master, replicas = { [instance] = { uri = port, master = flag } } }
        end
        return {
            identification_mode = 'name_as_key',
            sharding = { ['rs-10'] = replicaset('s-9', 1), ['rs-9'] = replicaset('s-10', 2) },
        }
    end
    -- Bytewise, "10" comes before "9".
    t.eq(vshard.rebalancer.select(named(nil, true)).instance, 's-10')
    local masters = { ['rs-10'] = 's-9', ['rs-9'] = 's-10' }
    t.eq(vshard.rebalancer.select(named('auto'), masters).instance, 's-9')
end)

t.test('a second true, or a true inside a false replicaset, is refused in any mode', function()
    for _, text in ipairs({
        'a: a1(yes) a2(yes)',
        'a: a1(yes) | b: b1(yes)',
        'a(yes): a1 | b(yes): b1',
        'a(yes): a1 | b: b1(yes)',
        'a(yes): a1(yes)',
        'a(no): a1(yes)',
    }) do
        for _, mode in ipairs({ 'auto', 'manual', 'off' }) do
            local config = sketch.config(text, { rebalancer_mode = mode })
            local err = t.throws('rebalancer', vshard.rebalancer.select, config)
            t.eq(type(err), 'string', text)
            t.contains(err, 'sharding.' .. sketch.id('a'), text)
        end
    end
end)
