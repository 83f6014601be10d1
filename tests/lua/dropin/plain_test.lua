-- The router in stock LuaJIT and Lua 5.4: its API, and the values of docs/plain-lua.md.

local Cluster = require('harness.cluster')
local paths = require('harness.paths')
local process = require('harness.process')
local samples = require('harness.samples')
local shared = require('harness.shared')
local t = require('harness.test')

local HOSTS = {
    { name = 'LuaJIT', program = 'luajit', version = '5.1' },
    { name = 'Lua 5.4', program = 'lua5.4', version = '5.4' },
}
local CONFIG = [[{
    bucket_count = %d,
    sharding = { [%q] = { master = 'auto', replicas = { [%q] = { uri = %q } } } },
}]]
local KEYS = 'true negative fraction above_2_53 largest smallest uuid decimal'

local cluster = shared(function()
    local cluster = Cluster.start({ replicasets = { 1 }, config = { bucket_count = 3001 } })
    samples.install(cluster.nodes)
    return cluster
end)

-- Runs a case of plain_client.lua for the names in `expected`, and compares its report.
local function check(host, case, expected)
    local node = cluster().a1
    local count = cluster().config.bucket_count
    local config = CONFIG:format(count, cluster().a.id, node.id, node.config.uri)
    local argv = { host.program, paths.suites .. '/dropin/plain_client.lua', case, config }
    for name in pairs(expected) do
        table.insert(argv, name)
    end
    local output, code = process.run(argv, { env = paths.environment('ours', host.version) })
    t.eq(code, 0, output)
    local found = {}
    for name, text in output:gmatch('(%S+) = ([^\n]*)') do
        found[name] = text
    end
    for name, text in pairs(expected) do
        t.eq(found[name], text, name)
    end
end

for _, host in ipairs(HOSTS) do
    local has_cdata = host.version == '5.1'

    t.test(host.name .. ' receives values as documented', function()
        check(host, 'received', {
            ['false'] = 'boolean false',
            null = 'NULL',
            negative = 'number -129',
            float = 'number 1.5',
            below_1e14 = 'number 99999999999999',
            above_2_53 = has_cdata and 'cdata 9007199254740993ULL' or 'number 9007199254740993',
            smallest = has_cdata and 'cdata -9223372036854775808LL'
                or 'number -9223372036854775808',
            largest = (has_cdata and 'cdata' or 'table') .. ' 18446744073709551615ULL',
            text = 'string größe',
            empty_table = 'table seq',
            empty_map = 'table map',
            tuple = 'table seq',
            decimal = 'table 1',
            uuid = 'table 2',
            datetime = samples.values.datetime and 'table 4',
        })
    end)

    t.test(host.name .. ' sends back unchanged what it received', function()
        local expected = {}
        for name in pairs(samples.values) do
            -- A varbinary returns as a string, and the keys of a map in any order.
            if not ({ varbinary = 1, error = 1, nested = 1, array_as_map = 1 })[name] then
                expected[name] = cluster().a1:exec(function(sample)
                    local msgpack, known = require('msgpack'), require('harness.samples')
                    return known.encoded(msgpack.decode(msgpack.encode(known.boxed(sample)))[1])
                end, name)
            end
        end
        check(host, 'returned', expected)
    end)

    t.test(host.name .. ' sends its own values as documented', function()
        -- Each is the number of arguments and the one argument, in an array.
        check(host, 'sent', {
            null = '9201c0',
            empty = '920190',
            empty_map = '920180',
            holes = '92019301c003',
            sparse = '9201816401',
            whole = '9201cf0000010000000000',
            uuid = '9201d802' .. ('01'):rep(16),
            ['function'] = 'a function cannot be encoded',
            cyclic = 'a table is cyclic or nested deeper than 160',
        })
    end)

    t.test(host.name .. ' gives a received key the bucket that Tarantool gives it', function()
        local expected = {}
        for name in KEYS:gmatch('%S+') do
            expected[name] = cluster().router:exec(function(sample)
                local key, router = require('harness.samples').values[sample], vshard.router
                local by_text = sample == 'decimal' and 'refused' or router.bucket_id_strcrc32(key)
                return router.bucket_id_mpcrc32(key) .. ' ' .. by_text
            end, name)
        end
        check(host, 'hashed', expected)
    end)

    t.test(host.name .. ' has the calls, futures, objects and reports of a router', function()
        check(host, 'api', {
            callrw = '1 1 2 3',
            callro = '1 1 2 3',
            callbro = '1 1 2 3',
            callre = '1 1 2 3',
            callbre = '1 1 2 3',
            map_callrw = 'a1',
            map_call = 'a1',
            futures = 'false 1 2 end',
            wait_result = 'true',
            on_push = 'end 2',
            error = 'Outer 77 boom outside ' .. box.error.NO_SUCH_SPACE,
            timeout = 'true',
            buffer = 'false the option buffer needs Tarantool',
            conn = 'nil true',
            sync = 'true',
            bootstrap = 'NON_EMPTY',
            buckets_info = 'available_rw',
            info = 'available',
            new = 'a1',
            disable = 'ROUTER_IS_DISABLED',
            outdated = 'OBJECT_IS_OUTDATED',
        })
    end)
end
