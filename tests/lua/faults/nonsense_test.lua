-- Arguments that make no sense, and rows that are no MessagePack, get errors and harm nothing.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local cluster = shared(function()
    return Cluster.start({ replicasets = { 1, 1 }, config = { rebalancer_mode = 'off' } })
end)

t.test('a chunk of rows that is malformed or too deep is refused, and leaves nothing', function()
    local bucket = probe.bucket(cluster().a1)
    local row = '\x93\1' .. string.char(bucket)
    for i, chunk in ipairs({
        row,
        row .. '\xdb\xff\xff\xff\xff',
        row .. '\xc1',
        '\xdd\xff\xff\xff\xff',
        '\1',
        '\x90',
        row .. ('\x91'):rep(1e6),
        row .. '\xd8\2short',
    }) do
        local is_stored, err = cluster().b1:exec(function(key, from, id, bytes)
            local run = vshard.storage._call
            local offer =
                { from = from, buckets = { id }, spaces = {}, turn_timeout = 30, patience = 0 }
            assert(run('transfer_reserve', key, offer))
            assert(run('transfer_open', key, { 1 }))
            return run('transfer_rows', key, id, 'kv', bytes)
        end, i, cluster().a.id, bucket, chunk)
        t.eq(is_stored, nil, i)
        t.lacks(t.ok(err).message, 'internal')
        transfers.wait_holding(cluster().b1, bucket, 'absent', 0)
    end
    transfers.fill(cluster().a1, bucket, 10)
    transfers.must_send(cluster().a1, bucket, cluster().b)
    t.eq(transfers.wait_one_owner(cluster(), bucket, 10), 'b')
end)

t.test('no argument of a command, however wrong, panics or stops a storage', function()
    local node = cluster().a1
    local tried, odd = node:exec(function()
        local run, commands = require('vshard.storage.call.commands'), nil
        for i = 1, debug.getinfo(run).nups do
            local name, value = debug.getupvalue(run, i)
            commands = name == 'commands' and value or commands
        end
        local values = { 0 / 0, -1, -1e308, -1LL, '\xff', box.NULL, true, {}, { 0 / 0 }, { {} } }
        local count, found = 0, {}
        for name in pairs(commands) do
            for _, first in ipairs(values) do
                for _, second in ipairs(values) do
                    require('fiber').create(function()
                        local ok, result, err = pcall(run, name, first, second, second, first)
                        err = tostring(ok and err or result)
                        if err:find('panic') or err:find('internal error') then
                            table.insert(found, name .. ': ' .. err)
                        end
                        count = count + 1
                    end)
                end
            end
        end
        require('fiber').sleep(0.5)
        return count, found
    end)
    t.ok(tried > 2000, tried)
    t.eq(odd, {})
    t.lacks(node:log(), 'panic')
    local bucket = probe.bucket(node)
    t.eq(probe.writer(cluster().router, bucket), 'a1')
    t.ok(probe.call(cluster().router, 'map_callrw', 'app.whoami', {}, probe.PATIENT))
    transfers.must_send(node, bucket, cluster().b)
end)

t.test('no argument, however wrong, panics or ends a router', function()
    local router = cluster():add_router('abused')
    local tried, odd = router:exec(function()
        local cyclic, count, found = {}, 0, {}
        cyclic.timeout, cyclic.bucket_ids, cyclic[1] = cyclic, cyclic, cyclic
        local values = { 0 / 0, -1, 1e308, 1, 2 ^ 63, -1LL, '\xff', 'app.echo', box.NULL, print }
        table.insert(values, cyclic)
        table.insert(values, { timeout = 1e308, bucket_ids = { 0 / 0 } })
        table.insert(values, { timeout = -1e308 })
        local skipped = { stop = true, disable = true, on_master_change = true }
        for name, func in pairs(vshard.router) do
            local is_tried = type(func) == 'function' and not skipped[name]
            for _, first in ipairs(is_tried and values or {}) do
                for _, second in ipairs(values) do
                    local ok, err = pcall(func, first, second, {}, second)
                    count = count + 1
                    if not ok and (type(err) == 'userdata' or tostring(err):find('panic')) then
                        table.insert(found, name .. ': ' .. tostring(err))
                    end
                end
            end
        end
        return count, found
    end)
    t.ok(tried > 3000, tried)
    t.eq(odd, {})
    t.lacks(router:log(), 'panic')
    t.ok(probe.writer(router, 1))
    router:kill()
end)
