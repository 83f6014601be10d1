-- `vshard.heap` and `vshard.version`, which other packages require.

local heap = require('vshard.heap')
local paths = require('harness.paths')
local process = require('harness.process')
local t = require('harness.test')
local version = require('vshard.version')

local function exercise(precedes)
    local queue, members = heap.new(precedes), {}
    local function forget(item)
        t.eq(item.index, -1)
        for i, member in ipairs(members) do
            if member == item then
                return table.remove(members, i)
            end
        end
        error('the heap gave an item that it did not hold')
    end
    for _ = 1, 5000 do
        local action, some = math.random(8), members[math.random(math.max(#members, 1))]
        if action <= 4 or not some then
            table.insert(members, { key = math.random(50) })
            queue:push(members[#members])
        elseif action == 5 then
            forget(queue:pop())
        elseif action == 6 then
            queue:remove(some)
            forget(some)
        elseif action == 7 then
            some.key = math.random(50)
            queue:update(some)
        else
            queue:top().key = math.random(50)
            queue:update_top()
        end
        local least
        for _, member in ipairs(members) do
            least = math.min(least or member.key, member.key)
        end
        t.eq(queue:count(), #members)
        t.eq(queue:top() and queue:top().key, least)
    end
end

t.test('the top of a heap is its least item after any operations', function()
    math.randomseed(1)
    exercise(function(a, b)
        return a.key < b.key
    end)
    exercise(function(a, b)
        return a.key <= b.key
    end)
end)

t.test('a heap ignores the removal of what it does not hold', function()
    local queue, item = heap.new(rawequal), {}
    t.eq(queue:pop(), nil)
    queue:remove_top()
    queue:remove_try(item)
    queue:push(item)
    queue:remove_try(item)
    queue:push({})
    queue:remove_try(item)
    t.eq(queue:count(), 1)
    queue:remove_top()
    t.eq(queue:count(), 0)
end)

t.test('versions sort by number, then stage, then commit', function()
    local ascending = {
        '1.10.15',
        '2.9.0-3-gabc',
        '2.10.0-entrypoint',
        '2.10.0-entrypoint-7-gabc',
        '2.10.0-alpha1',
        '2.10.0-beta2',
        '2.10.0-beta10',
        '2.10.0-rc1-1',
        '2.10.0',
        '2.10.0-12-gabc-dirty',
        '10.0.0',
    }
    for i, left in ipairs(ascending) do
        for j, right in ipairs(ascending) do
            local a, b = version.parse(left), version.parse(right)
            t.eq({ a < b, a <= b, a == b }, { i < j, i <= j, i == j }, { left, right })
        end
    end
end)

t.test('a version shows its parts, and a text without three numbers is refused', function()
    local parsed = version.parse('2.10.1-beta2-86-gc9673f3')
    t.ok(parsed == version.new(2, 10, 1, 'beta', 2, 86))
    t.eq({ parsed.id_middle, parsed.rel_type, parsed.id_commit }, { 10, 'beta', 86 })
    t.eq(tostring(parsed), '2.10.1-beta2-86')
    t.eq(tostring(version.parse('3.3.0')), '3.3.0-0')
    t.throws('"3.3" is not a version', version.parse, '3.3')
end)

t.test('the heap and the versions work in Lua 5.4', function()
    local script = [[
        local queue = require('vshard.heap').new(function(a, b) return a[1] < b[1] end)
        for _, text in ipairs({ '3.0.0', '2.6.0-rc1', '2.11.2-4', '2.6.0' }) do
            queue:push({ require('vshard.version').parse(text) })
        end
        while queue:top() do io.write(tostring(queue:pop()[1]), ' ') end
    ]]
    local output = process.run(
        { 'lua5.4', '-e', script },
        { env = paths.environment('ours', '5.4') }
    )
    t.eq(output, '2.6.0-rc1-0 2.6.0-0 2.11.2-4 3.0.0-0 ')
end)
