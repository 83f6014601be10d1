-- `vshard check` on a Tarantool 3 cluster config: by itself, and with a Tarantool to judge.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local command = require('operators.command')
local fio = require('fio')
local paths = require('harness.paths')
local process = require('harness.process')
local t = require('harness.test')

local GOOD = [[
credentials:
  roles:
    keeper: {roles: [sharding]}
  users:
    storage: {password: ]] .. Cluster.PASSWORD .. [[, roles: [keeper]}
iproto:
  listen: [{uri: 'unix/:./{{ instance_name }}.sock'}]
  advertise: {sharding: {login: storage}}
feedback: {enabled: false}
sharding: {bucket_count: 30}
groups:
  storages:
    replicasets:
      east:
        sharding: {roles: [storage], weight: 2}
        replication: {failover: manual, peers: []}
        leader: east1
        instances:
          east1: {}
          east2: {}
]]
local EAST = 'groups.storages.replicasets.east.'
local ALONE, JUDGED = '--no-tarantool', '--tarantool=' .. paths.tarantool

local function edited(from, to)
    local first, last = GOOD:find(from, 1, true)
    return GOOD:sub(1, t.ok(first, from) - 1) .. to .. GOOD:sub(last + 1)
end

local function check(text, how, env)
    return command.json({ 'check', command.file('c.yaml', text), how }, env)
end

-- Alone, and with this Tarantool too if it is of that release or a later one.
local function each_way(major, minor, fn)
    fn(ALONE)
    if Declared.is_at_least(major, minor) then
        fn(JUDGED)
    end
end

local function does_not_start(text)
    local file = command.file('c.yaml', text)
    local output, code = process.run(
        { paths.tarantool, '--name', 'east1', '--config', file },
        { dir = fio.dirname(file), env = paths.environment('ours'), timeout = 30 }
    )
    t.eq(code, 1, output)
end

-- {from, to, the path, a part of the text}
local MISTAKES = {
    { 'leader: east1', 'leader: east9', EAST .. 'leader', 'no such instance' },
    { 'failover: manual', 'failover: election', EAST .. 'leader', 'failover: manual' },
    { 'east1: {}', 'east1: {replication: {anon: true}}', EAST .. 'leader', 'anonymous' },
    { 'bucket_count', 'bucket_cuont', 'sharding.bucket_cuont', "mean 'bucket_count'" },
    { 'weight', 'wieght', EAST .. 'sharding.wieght', "mean 'weight'" },
    { 'bucket_count', 'failover_interval', 'sharding.failover_interval', 'roles.vshard' },
    { 'bucket_count', 'shard_index', 'sharding.shard_index', 'name of an index' },
    { 'weight', 'sync_timeout', EAST .. 'sharding.sync_timeout', 'top of the file' },
    { '[storage]', '[storage, ruoter]', EAST .. 'sharding.roles', 'expected a list' },
    { '[storage]', '[rebalancer]', EAST .. 'sharding.roles', "needs 'storage'" },
    { '2: {}', '2: {sharding: {lock: true}}', EAST .. 'instances.east2.sharding.lock', 'whole' },
    { '{login: storage}', "''", 'iproto.advertise.sharding', 'expected a map' },
    { 'login', 'logn', 'iproto.advertise.sharding.logn', "mean 'login'" },
    { 'east2: {}', 'east2:', EAST .. 'instances.east2', 'an empty one is {}' },
    { '[sharding]', '[replication]', 'credentials.users.storage.roles', "lacks 'sharding'" },
}

t.test('a mistake in what sharding depends on is refused with its path', function()
    each_way(3, 0, function(how)
        t.eq(select(2, check(GOOD, how)), 0)
        for _, case in ipairs(MISTAKES) do
            local result, code = check(edited(case[1], case[2]), how)
            t.eq({ code, result.errors[1] and result.errors[1].path }, { 1, case[3] }, result)
            t.contains(result.errors[1].text, case[4])
        end
    end)
end)

t.test('Tarantool does not start with any of those mistakes', function()
    Declared.needs(3, 3)
    for _, case in ipairs(MISTAKES) do
        does_not_start(edited(case[1], case[2]))
    end
end)

t.test('what only Tarantool can judge is refused by it, or else named as not checked', function()
    local text = GOOD .. 'memtx: {memroy: 1}\n'
    local result, code = check(text, ALONE)
    t.contains(result.not_checked[1], 'credentials, feedback, iproto, memtx, replication')
    t.eq({ code, result.tarantool }, { 0 })
    t.contains(command.run({ 'check', command.file('c.yaml', text), ALONE }), 'Not checked: cred')
    Declared.needs(3, 0)
    for mistake, path in pairs({
        [text] = 'memtx',
        [edited('east2: {}', 'east2: {database: {mode: rw}}')] = EAST .. 'instances.east1',
    }) do
        result, code = check(mistake, JUDGED)
        t.eq({ code, #result.errors, result.errors[1].path }, { 1, 1, path }, result)
        t.contains(result.errors[1].text, 'Tarantool ' .. _TARANTOOL:match('^[%d.]+') .. ' refuses')
        does_not_start(mistake)
    end
end)

t.test('the Tarantool on PATH judges if it can, and starts no instance', function()
    local file = command.file('c.yaml', GOOD)
    local dir = fio.dirname(file)
    assert(fio.symlink(paths.tarantool, dir .. '/tarantool'))
    local env = { PATH = dir, TT_INSTANCE_NAME = 'east1', TT_CONFIG = file }
    local result, code = command.json({ 'check', file }, env)
    t.eq(code, 0, result)
    if Declared.is_at_least(3, 0) then
        t.eq({ result.tarantool, result.not_checked }, { _TARANTOOL:match('^[%d.]+'), {} })
    else
        t.contains(result.not_checked[1], 'which has no cluster config')
    end
    t.eq(#fio.listdir(dir), 2)
end)

t.test('a --tarantool that cannot judge is an error, not a verdict', function()
    for _, program in ipairs({ '/nonexistent/tarantool', '/bin/true' }) do
        local result, code = check(GOOD, '--tarantool=' .. program)
        t.contains(result.error, 'cannot use --tarantool: ' .. program)
        t.eq(code, 2)
    end
end)

t.test("Tarantool's refusals show no password", function()
    Declared.needs(3, 0)
    local password = Cluster.PASSWORD
    for _, text in ipairs({
        edited(password, "'{{" .. password .. "}}'"),
        GOOD .. ("log: {to: 'storage:%s@host:1'}\n"):format(password),
    }) do
        t.contains(t.show(check(text, JUDGED).errors), 'refuses it')
    end
end)

t.test('a variable that this machine lacks, and sharding does not need, is no error', function()
    each_way(3, 0, function(how)
        local result, code = check(GOOD .. 'config: {context: {x: {from: env, env: UNSET}}}', how)
        t.contains(result.not_checked[1], 'config')
        t.eq(code, 0, result)
    end)
end)

t.test('the options are those that Tarantool passes, and the role overrides them', function()
    local role = 'roles_cfg: {roles.vshard: {rebalancer_max_sending: 8}}\n'
    each_way(3, 0, function(how)
        t.eq(check(GOOD, how).config.rebalancer_max_sending, 1)
        local enabled = GOOD .. 'roles: [roles.vshard]\n'
        t.eq(check(enabled .. role, how).config.rebalancer_max_sending, 8)
        local idle = check(GOOD .. role, how)
        t.eq(idle.config.rebalancer_max_sending, 1)
        t.contains(idle.warnings[1].text, 'has no effect')
        local bad = check(enabled .. role:gsub('8', '80'), how).errors
        t.eq({ #bad, bad[1].path }, { 1, 'roles_cfg.roles.vshard.rebalancer_max_sending' })
        local uneven = enabled:gsub('east2: {}', 'east2: {' .. role:sub(1, -2) .. '}')
        t.eq(check(uneven, how).warnings[1].path, EAST .. 'instances.east2')
    end)
end)

t.test('included files are merged over the one that includes them, each once', function()
    local file = command.file('c.yaml', 'include: [parts/*.yaml, none.yaml]\nsharding: {}\n')
    local function write(name, text)
        assert(fio.mktree(fio.dirname(file) .. '/parts'))
        local part = assert(io.open(fio.dirname(file) .. '/' .. name, 'w'))
        part:write(text)
        part:close()
    end
    write('parts/1.yaml', GOOD .. 'include: [../deep.yaml]\n')
    write('deep.yaml', 'sharding: {bucket_count: 40, sched_ref_quota: 5}\n')
    write('parts/2.yaml', 'sharding: {bucket_count: 50}\ninclude: [1.yaml, 2.yaml]\n')
    write('parts/3.yaml', '# nothing yet\n')
    write('parts/.hidden.yaml', 'sharding: {sched_move_quota: 9}\n')
    each_way(3, 6, function(how)
        local result = command.json({ 'check', file, how })
        local config = t.ok(result.config, result)
        t.eq({ config.bucket_count, config.sched_ref_quota, config.sched_move_quota }, { 50, 5, 1 })
        t.contains(result.warnings[1].text, "'none.yaml' matches no file")
    end)
    write('parts/3.yaml', 'a: 1\nb: [\n')
    t.contains(command.run({ 'check', file }), 'parts/3.yaml, line 3: is not YAML')
end)

t.test('durations have units, and a variable may be a number or a flag', function()
    local text = edited(
        'bucket_count: 30',
        'sync_timeout: 250ms, failover_ping_timeout: 1.5 m, '
            .. "shard_index: 'by_{{ context.flag }}_{{ context.word }}_{{ context.n }}'"
    ) .. 'config: {context: {n: 7, flag: true, word: id}}\n'
    each_way(3, 8, function(how)
        local result = check(text, how)
        local config = t.ok(result.config, result)
        t.eq({ config.sync_timeout, config.failover.ping_timeout }, { 0.25, 90 })
        t.eq(config.shard_index, 'by_true_id_7')
        for _, value in ipairs({ '2 parsecs', '-2s', "'{{ context.n }}'" }) do
            t.eq(check(text:gsub('250ms', value), how).errors[1].path, 'sharding.sync_timeout')
        end
    end)
end)

t.test('a Tarantool that lacks durations refuses them', function()
    Declared.needs(3, 0)
    if Declared.is_at_least(3, 7) then
        t.skip('this Tarantool may have durations')
    end
    t.eq(select(2, check(edited('bucket_count: 30', 'sync_timeout: 2s'), JUDGED)), 1)
end)

t.test('conditional sections count where a Tarantool is at hand, for every command', function()
    Declared.needs(3, 0)
    local file = command.file('c.yaml', GOOD .. [[
conditional:
- {if: tarantool_version >= 3.0.0, sharding: {bucket_count: 60}}
- {if: tarantool_version < 3.0.0, sharding: {bucket_count: 70}}
]])
    local result = command.json({ 'check', file, JUDGED })
    t.eq({ result.config.bucket_count, result.warnings }, { 60, {} })
    assert(fio.symlink(paths.tarantool, fio.dirname(file) .. '/tarantool'))
    t.eq(command.json({ 'status', file }, { PATH = fio.dirname(file) }).bucket_count, 60)
end)
