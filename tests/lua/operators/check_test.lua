-- `vshard check`, and how every sub-command reads its file. No cluster is needed.

local command = require('operators.command')
local fio = require('fio')
local paths = require('harness.paths')
local process = require('harness.process')
local sketch = require('harness.sketch')
local t = require('harness.test')

local function sample(name)
    local file = assert(io.open(paths.suites .. '/operators/configs/' .. name))
    local text = file:read('*a')
    file:close()
    return text
end

local function edited(name, from, to)
    local text, count = sample(name):gsub(from, to)
    t.eq(count, 1, from)
    return text
end

local function check(name, text, ...)
    return command.json({ 'check', command.file(name, text), ... })
end

-- The output for a file that must be found invalid.
local function refusal(name, text)
    local output, code = command.run({ 'check', command.file(name, text) })
    t.eq(code, 1, output)
    return output
end

t.test('one cluster reads the same from Lua, JSON, YAML and a Tarantool 3 config', function()
    local expected = check('c.json', sample('cluster.json'))
    t.eq(expected.config.bucket_count, 300)
    t.eq(expected.config.sharding.west.weight, 2.5)
    t.eq(expected.config.sharding.east.instances.east2.uri.safe, 'storage@127.0.0.1:3302')
    t.eq(expected.rebalancer.replicaset, 'west')
    for _, name in ipairs({ 'cluster.lua', 'cluster.yaml' }) do
        t.eq({ check(name, sample(name)) }, { expected, 0 }, name)
    end
    -- These are what Tarantool passes of its own accord.
    local config = expected.config
    config.rebalancer_max_sending, config.box_cfg_mode = 1, 'manual'
    config.schema_management_mode = 'manual_access'
    config.sharding.east.failover_mode, config.sharding.west.failover_mode = 'off', 'off'
    local derived, code = check('c.yaml', sample('declarative.yaml'), '--no-tarantool')
    t.eq({ derived.config, derived.rebalancer, code }, { config, expected.rebalancer, 0 })
end)

t.test('a byte order mark, CRLF, UTF-16 and an upper-case extension change nothing', function()
    for _, name in ipairs({ 'cluster.lua', 'cluster.json', 'cluster.yaml' }) do
        local text = sample(name)
        local expected = check(name, text)
        t.ok(expected.is_valid)
        t.eq(check(name:upper(), '\xef\xbb\xbf' .. text:gsub('\n', '\r\n')), expected, name)
        t.eq(check(name, '\xff\xfe' .. text:gsub('.', '%0\0')), expected, name)
    end
end)

t.test('every error and warning is listed with its path', function()
    local config, sections = sketch.config('a(auto): a1', { rebalancer_mode = 'Manual' })
    sections.a.weight, sections.a.rebalacer, sections.a1.rebalancer = -1, false, 'yes'
    local output, code = command.run({ 'check', config })
    local path = 'sharding.' .. sketch.id('a')
    t.contains(output, 'error: ' .. path .. '.weight: found -1')
    t.contains(output, path .. '.replicas.' .. sketch.id('a1') .. ".rebalancer: found 'yes'")
    t.contains(output, "error: rebalancer_mode: found 'Manual'")
    t.contains(output, 'warning: ' .. path .. '.rebalacer: is unknown')
    t.eq(code, 1)
    t.eq(select(2, command.run({ 'status', config })), 2)
end)

t.test('a valid config gets who would run the rebalancer, and why', function()
    for text, expected in pairs({
        ['a: a1(master) | b: b1(master) b2(yes)'] = sketch.id('b2') .. ' (the instance has',
        ['a(auto,no): a1 | b(auto): b1'] = 'the master of ' .. sketch.id('b'),
        ['a(no): a1(master)'] = 'nowhere (no master is eligible',
    }) do
        local output, code = command.run({ 'check', (sketch.config(text)) })
        t.contains(output, 'Rebalancer: ' .. expected)
        t.eq(code, 0)
    end
end)

t.test('YAML scalars mean what they mean to Tarantool', function()
    local off = check('c.yml', edited('cluster.yaml', 'mode: manual', 'mode: off'))
    t.contains(off.rebalancer.reason, "'off'")
    t.contains(refusal('c.yml', edited('cluster.yaml', 'yes', "'yes'")), "lock: found 'yes'")
    t.contains(refusal('c.yml', edited('cluster.yaml', 'yes', 'True')), "lock: found 'True'")
end)

t.test('YAML merge keys are followed, with a warning that Tarantool does not', function()
    local text = edited('cluster.yaml', '  east:', '  east: &base\n    weight: 7')
    local result = check('c.yaml', text:gsub('master: %*auto', '<<: *base') .. '')
    t.eq(result.config.sharding.west.master.mode, 'auto')
    t.eq(result.config.sharding.west.weight, 2.5)
    t.eq(result.config.sharding.west.instances.east1, nil)
    t.contains(result.warnings[1].text, '<<')
end)

t.test('a file that is broken or ambiguous is refused with the place', function()
    for _, case in ipairs({
        { 'c.yaml', 'a: 1\nb: [1, 2\nc: 3\n', 'line 3: is not YAML' },
        { 'c.yaml', 'a: 1\n---\nb: 2\n', 'line 2: begins a second document' },
        { 'c.yaml', 'a: 1\nb: caf\xe9\n', 'line 2: is not UTF-8' },
        { 'c.yaml', '# nothing\n', 'the file is empty' },
        {
            'c.yaml',
            edited('cluster.yaml', 'lock: yes', 'weight: 1'),
            'west.weight: is given twice',
        },
        { 'c.json', '{"a": 1, "a": 2}', 'a: is given twice' },
        { 'c.json', '{\n"a": 1,\n}', 'at line 3' },
        { 'c.json', '{\n"a": 1 // one\n}', 'line 2 column 8; JSON has no comments' },
        { 'c.yaml', 'a:\xc2\xa01\nb: 2\n', 'line 1: has a no-break space' },
        { 'c.lua', "\nreturn { uri = 'u:hunter2-secret@h:1\n}", 'line 2: unfinished string' },
        { 'c.json', '```json\n{}\n```\n', 'line 1: has a Markdown fence' },
        { 'c.lua', '\27[32mreturn\27[0m {}', "line 1: has a terminal's colour codes" },
        { 'c.json', '\n', 'the file is empty' },
        { 'c.lua', 'local config = {}', 'returns nothing' },
    }) do
        t.contains(refusal(case[1], case[2]), case[3])
    end
end)

t.test('a file whose replicasets are not where they belong is told where they are', function()
    local lua, declared =
        sample('cluster.lua'), 'Tarantool 3 cluster config that lists no instances'
    local function inner(path)
        return ('local cfg = (function() %s end)()\nreturn %s'):format(lua, path)
    end
    for _, case in ipairs({
        { 'c.lua', inner('{ cfg = cfg }'), "is inside 'cfg'" },
        { 'c.lua', inner('{ config = cfg }'), "is inside 'config'" },
        { 'c.lua', inner('cfg.sharding'), "'east' looks like a replicaset" },
        { 'c.yaml', 'credentials: {users: {}}\n', declared },
        { 'c.yaml', 'sharding: {bucket_count: 300}\n', declared },
        { 'c.yaml', 'iproto: {}\ngroups:\n', 'It must be a map of groups' },
        { 'c.yaml', 'replicasets: {east: {}}\n', "'replicasets' is at the top" },
        { 'c.yaml', 'config: {etcd: {prefix: /app}}\n', 'They are in config.etcd' },
        { 'c.yaml', edited('declarative.yaml', 'groups:', 'group:'), "Is 'group' meant to be" },
    }) do
        t.contains(refusal(case[1], case[2]), case[3])
    end
end)

t.test('errors in a Tarantool 3 config point into that file', function()
    for _, case in ipairs({
        { '2%.5', '-1', 'groups.storages.replicasets.west.sharding.weight: found -1' },
        { '1:3303', '1:port', 'groups.storages.replicasets.west.instances.west1.uri: is not' },
        { '127.0.0.1:3303', '0.0.0.0:3303', 'instances.west1: has no address to connect to' },
        { 'count: 300', 'count: 0', 'sharding.bucket_count: found 0' },
        { 'login: storage', 'login: nobody', "'nobody' is not in credentials.users" },
    }) do
        t.contains(refusal('c.yaml', edited('declarative.yaml', case[1], case[2])), case[3])
    end
end)

t.test('variables of a Tarantool 3 config are filled in', function()
    local uri = "'unix/:{{context.run}}/{{ replicaset_name }}.{{ instance_name }}'"
    local text = edited('declarative.yaml', '127.0.0.1:3303', uri)
        .. 'config: {context: {run: {from: env, env: RUN_DIR}}}\n'
    local result = command.json({ 'check', command.file('c.yaml', text) }, { RUN_DIR = '/run' })
    t.eq(result.config.sharding.west.instances.west1.uri.address, 'unix/:/run/west.west1')
    t.contains(refusal('c.yaml', text), '$RUN_DIR: it is not set')
end)

t.test('conditional sections of a Tarantool 3 config are not skipped in silence', function()
    local text = sample('declarative.yaml') .. 'conditional: [{if: tarantool_version > 3.0.0}]\n'
    t.eq(check('c.yaml', text, '--no-tarantool').warnings[1].path, 'conditional')
end)

t.test('a Lua config cannot reach the system', function()
    local target = fio.dirname(command.file('keep', '')) .. '/written'
    for _, code in ipairs({
        ('io.open(%q, "w")'):format(target),
        ('os.execute(%q)'):format('touch ' .. target),
        'require("ffi")',
        'loadstring("return 1")',
        'box.cfg({})',
    }) do
        local output = refusal('c.lua', '\n' .. code .. '\n' .. sample('cluster.lua'))
        t.contains(output, 'line 2: ' .. code:match('^[^(]+') .. ' is not available')
    end
    t.eq(fio.path.exists(target), false)
    local hidden = 'assert(not (_G or debug or jit or package or getfenv or rawget))\n'
    t.ok(check('c.lua', hidden .. sample('cluster.lua')).is_valid)
    t.contains(refusal('c.lua', string.dump(function() end)), 'binary chunk')
end)

t.test('a Lua config reads only the environment variables that it is given', function()
    local text = edited('cluster.lua', '300ULL', "tonumber(os.getenv('BUCKETS'))")
    local file, env = command.file('c.lua', text), { BUCKETS = '77' }
    t.contains(command.run({ 'check', file }, env), 'needs --env BUCKETS')
    t.eq(command.json({ 'check', file, '--env', 'BUCKETS' }, env).config.bucket_count, 77)
end)

t.test('a file that would never end or would fill the memory is stopped', function()
    t.contains(refusal('c.lua', 'while true do pcall(error) end'), 'takes over 5 s')
    t.contains(refusal('c.lua', "return ('x'):rep(2 ^ 30)"), 'needs over 128 MiB')
    t.contains(refusal('c.lua', 'local c = {} c.c = c return c'), 'cyclic')
    local laughs = { 'a0: &a0 [x, x, x, x, x, x, x, x, x, x]' }
    for i = 1, 12 do
        laughs[i + 1] = ('a%d: &a%d [%s]'):format(i, i, ('*a' .. i - 1):rep(10, ', '))
    end
    t.contains(refusal('c.yaml', table.concat(laughs, '\n')), 'makes over 1000000 values')
    t.contains(refusal('c.yaml', ('- '):rep(100000)), 'nested deeper')
    t.contains(refusal('c.json', ('['):rep(100000)), 'recursion limit')
end)

t.test('a missing file, an unknown format and bad arguments exit with 2', function()
    local result, code = command.json({ 'check', '/nonexistent/c.lua' })
    t.contains(result.error, 'No such file')
    t.eq(code, 2)
    local file = command.file('config', sample('cluster.json'))
    t.contains(command.run({ 'check', file }), 'give --format')
    t.eq(select(2, command.run({ 'check', file, '--format', 'json' })), 0)
    t.eq(select(2, command.run({ 'status', file, '--timeout', 'nan' })), 2)
end)

t.test('every sub-command has help that mentions --json', function()
    for _, name in ipairs({ 'check', 'status', 'plan', 'wait', 'doctor' }) do
        local output, code = command.run({ name, '--help' })
        t.contains(output, 'Usage: vshard ' .. name)
        t.contains(output, '--json')
        t.eq(code, 0)
    end
end)

t.test('colours obey NO_COLOR, and names cannot drive the terminal', function()
    local config = sketch.config('a(auto): a1')
    config.sharding[sketch.id('a')].replicas[sketch.id('a1')].name = 'a\27[2J\n1'
    t.contains(command.run({ 'status', config }, { CLICOLOR_FORCE = '1' }), '\27[31m')
    local output = command.run({ 'status', config }, { CLICOLOR_FORCE = '1', NO_COLOR = '1' })
    t.contains(output, 'a\\u{1b}[2J\\n1 is unreachable')
    t.lacks(output, '\27')
end)

t.test('the status fits the width of the terminal', function()
    local config = sketch.config('a(auto): a1 a2 | b(auto): b1')
    for _, columns in ipairs({ 80, 60 }) do
        local output = command.run({ 'status', config }, { COLUMNS = tostring(columns) })
        t.contains(output, '?  ')
        t.contains(output, ' unreachable\n')
        for line in output:gmatch('[^\n]+') do
            t.ok(#line <= columns, line)
        end
    end
end)

t.test('--watch goes on printing until its reader leaves', function()
    local file = command.file('c.json', require('json').encode((sketch.config('a(auto): a1'))))
    local script = '"$0" status "$1" --watch --json --interval 0.01 | head -n 3'
    local output, code = process.run({ '/bin/sh', '-c', script, command.PATH, file })
    t.eq(select(2, output:gsub('"bucket_count":3000[^\n]*\n', '')), 3, output)
    t.lacks(output, 'panicked')
    t.eq(code, 0)
end)

t.test("none of the command's crates is in the module", function()
    local file = assert(io.open(paths.root .. '/build/5.1/vshard/native.so', 'rb'))
    local module = file:read('*a')
    file:close()
    -- A crate leaves the paths of its sources in whatever links it.
    t.ok(module:find('/tokio-1', 1, true))
    for _, crate in ipairs({
        'clap_builder',
        'console',
        'encoding_rs',
        'glob',
        'indicatif',
        'saphyr',
    }) do
        t.ok(not module:find('/' .. crate .. '-', 1, true), crate)
    end
end)
