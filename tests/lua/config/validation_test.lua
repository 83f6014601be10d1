-- What a config may say, and how a bad one is refused. Needs no cluster.

local json = require('json')
local secrets = require('harness.secrets')
local sketch = require('harness.sketch')
local t = require('harness.test')
local vshard = require('vshard')
local yaml = require('yaml')

local A = 'sharding.' .. sketch.id('a')
local A1 = A .. '.replicas.' .. sketch.id('a1')
local PATHS = { root = '', a = A .. '.', a1 = A1 .. '.' }

local function refusal(config)
    local ok, err = pcall(vshard.rebalancer.select, config)
    t.eq(ok, false, config)
    t.eq(type(err), 'string')
    return err
end

-- A good config in which one option of the root, of replicaset a or of instance a1 is changed.
local function with(level, option, value)
    local config, sections = sketch.config('a: a1 a2 | b: b1')
    sections.root = config
    sections[level][option] = value
    return config
end

local NAN, INFINITY = 0 / 0, 1 / 0

-- {level, option, values that are accepted, values that are refused}
local OPTIONS = {
    { 'root', 'sharding', { {} }, { 'a', 1 } },
    { 'root', 'bucket_count', { 1, 3000, 300ULL, 300LL }, { 0, -1, 1.5, '300', NAN, INFINITY } },
    { 'root', 'shard_index', { 'shard', 0, 1 }, { '', -1, 1.5, true } },
    { 'root', 'zone', { 1, 'east' }, { true, {} } },
    {
        'root',
        'weights',
        { {}, { { 0, 5 }, { 5, 0 } }, { east = { west = 1.5, east = 0 } } },
        { 1, { east = 1 }, { east = { west = -1 } }, { east = { east = 1 } } },
    },
    { 'root', 'rebalancer_mode', { 'auto', 'manual', 'off' }, { 'Manual', '', false, 1 } },
    { 'root', 'rebalancer_disbalance_threshold', { 0, 2.5 }, { -1, '1', NAN } },
    { 'root', 'rebalancer_max_sending', { 1, 15 }, { 0, 16, 1.5 } },
    { 'root', 'rebalancer_max_receiving', { 1, 100000 }, { 0, 1.5 } },
    { 'root', 'rebalancer_bucket_send_timeout', { 0.1, INFINITY }, { 0, -1, '1' } },
    { 'root', 'rebalancer_max_bytes_per_second', { 1, 1e9 }, { 0, -1, '1' } },
    { 'root', 'sync_timeout', { 0, 1.5, INFINITY }, { -1, NAN } },
    { 'root', 'connection_outdate_delay', { 0, 1.5 }, { -1, true } },
    { 'root', 'connection_fetch_schema', { true, false }, { 'true', 0 } },
    { 'root', 'failover_ping_timeout', { 0.1, 5, INFINITY }, { 0, -1 } },
    { 'root', 'failover_interval', { 0.1, 5, INFINITY }, { 0, -1 } },
    { 'root', 'failover_sequential_fail_count', { 1, 3 }, { -1, '3' } },
    { 'root', 'failover_replica_lag_limit', { 0.5, 30, INFINITY }, { -1, '30' } },
    { 'root', 'discovery_mode', { 'on', 'off', 'once' }, { 'twice', true } },
    { 'root', 'sched_ref_quota', { 0, 300 }, { -1, '1' } },
    { 'root', 'sched_move_quota', { 0, 1 }, { -1, '1' } },
    { 'root', 'box_cfg_mode', { 'auto', 'manual' }, { 'off' } },
    { 'root', 'schema_management_mode', { 'auto', 'manual_access' }, { 'manual' } },
    { 'root', 'identification_mode', { 'uuid_as_key' }, { 'name' } },
    { 'root', 'collect_bucket_garbage_interval', { 1, 'anything' }, {} },
    { 'root', 'collect_lua_garbage', { true }, {} },
    { 'a', 'replicas', { {} }, { 'a1', 1 } },
    { 'a', 'weight', { 0, 0.5, 100 }, { -1, INFINITY, NAN, '1' } },
    { 'a', 'lock', { true, false }, { 1, 'true' } },
    { 'a', 'master', { 'auto' }, { 'Auto', 'manual', true, false, 1, sketch.id('a1') } },
    { 'a', 'rebalancer', { true, false }, { 'yes', 1, 0 } },
    { 'a', 'uuid', {}, { sketch.id('a') } },
    {
        'a1',
        'uri',
        { 3301, '3301', 'host:3301', 'u:p@[::1]:3301', 'unix/:/a.sock', { uri = 'host:3301' } },
        { '', 'host:port', 'host:70000', 70000, true, {} },
    },
    { 'a1', 'listen', { 3301, '0.0.0.0:3301' }, {} },
    { 'a1', 'name', { 'first' }, { 1 } },
    { 'a1', 'zone', { 1, 'east' }, { true } },
    { 'a1', 'master', { true, false }, { 'auto', 1 } },
    { 'a1', 'rebalancer', { true, false }, { 'no', 1 } },
    { 'a1', 'uuid', {}, { sketch.id('a1') } },
}

t.test('every option takes its good values', function()
    for _, row in ipairs(OPTIONS) do
        for _, value in ipairs(row[3]) do
            local ok, err = pcall(vshard.rebalancer.select, with(row[1], row[2], value))
            t.ok(ok, err)
        end
    end
end)

t.test('every option refuses its bad values by its path', function()
    for _, row in ipairs(OPTIONS) do
        for _, value in ipairs(row[4]) do
            local ok, err = pcall(vshard.rebalancer.select, with(row[1], row[2], value))
            t.eq(ok, false, { row[2], value })
            t.contains(err, PATHS[row[1]] .. row[2])
        end
    end
end)

t.test('box.NULL means absent, for any option', function()
    local REQUIRED = { sharding = true, replicas = true, uri = true }
    for _, row in ipairs(OPTIONS) do
        local level, option = row[1], row[2]
        local outcome = { pcall(vshard.rebalancer.select, with(level, option, box.NULL)) }
        t.eq(outcome, { pcall(vshard.rebalancer.select, with(level, option, nil)) }, option)
        t.eq(outcome[1], not REQUIRED[option], option)
    end
end)

t.test('a config works as the JSON and YAML decoders give it', function()
    local config, sections = sketch.config('a(auto): a1 | b: b1(master)', { bucket_count = 300ULL })
    sections.a.rebalancer, sections.a1.master = box.NULL, box.NULL
    for _, codec in ipairs({ json, yaml }) do
        local decoded = codec.decode(codec.encode(config))
        t.eq(vshard.rebalancer.select(decoded).instance, sketch.id('b1'))
    end
end)

t.test('all errors come at once, each with its path, its value and what is allowed', function()
    local config, sections = sketch.config('a: a1', { rebalancer_mode = 'Manual' })
    sections.a.weight, sections.a1.rebalancer = -1, 'yes'
    local err = refusal(config)
    for path, words in pairs({
        [A1 .. '.rebalancer'] = { 'yes', 'true', 'false' },
        [A .. '.weight'] = { '-1', 'number' },
        rebalancer_mode = { 'Manual', 'auto', 'manual', 'off' },
    }) do
        local line = t.ok(err:match(path:gsub('%p', '%%%0') .. '([^\n]*)'), err)
        for _, word in ipairs(words) do
            t.contains(line, word)
        end
    end
end)

t.test("master = 'auto' is refused together with a master flag, true or false", function()
    for _, flag in ipairs({ true, false }) do
        local config, sections = sketch.config('a(auto): a1 a2')
        sections.a1.master = flag
        t.contains(refusal(config), A1 .. '.master')
    end
end)

t.test('options that contradict one another are refused', function()
    t.contains(refusal(sketch.config('a: a1(master) a2(master)')), 'master')
    t.contains(refusal(sketch.config('a: a1 | b: a1')), sketch.id('a1'))

    local config, sections = sketch.config('a: a1 | b: b1')
    sections.b1.uri = sections.a1.uri
    t.contains(refusal(config), 'uri')

    config, sections = sketch.config('a: a1 | b: b1')
    sections.a.weight, sections.b.weight = 0, 0
    t.contains(refusal(config), 'weight')
end)

t.test('what is no config at all is refused with a string', function()
    refusal(nil)
    refusal('sharding')
    t.contains(refusal({}), 'sharding')
end)

t.test('a URI with two readings is refused, and the error points to the table form', function()
    local err = refusal(with('a1', 'uri', 'storage:hunter2@/run@host:3301'))
    t.contains(err, 'table form')
    secrets.check_hidden(err, 'hunter2')
end)

t.test('no refusal shows a password', function()
    for _, uri in ipairs({
        'storage:hunter2@host:port',
        'storage:hunter2@',
        'storage:hunter2',
        'storage:a@hunter2@host:99999',
        { uri = 'host:port', login = 'storage', password = 'hunter2' },
        { uri = true, login = 'storage', password = 'hunter2' },
        { 'storage:hunter2@host:1', 'storage:hunter2@host:2', uri = false },
    }) do
        secrets.check_hidden(refusal(with('a1', 'uri', uri)), 'hunter2')
    end
    -- A URI where its instance's table belongs, and the same URI twice.
    secrets.check_hidden(
        refusal(with('a', 'replicas', { [sketch.id('a1')] = 'u:hunter2@host:1' })),
        'hunter2'
    )
    local config, sections = sketch.config('a: a1 a2')
    sections.a1.uri, sections.a2.uri = 'u:hunter2@host:1', 'u:hunter2@host:1'
    secrets.check_hidden(refusal(config), 'hunter2')
end)

t.test("the caller's table is left as it was", function()
    local config = sketch.config('a(auto): a1 | b: b1(master)')
    local before = table.deepcopy(config)
    vshard.rebalancer.select(config)
    t.eq(config, before)
end)
