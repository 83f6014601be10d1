-- A Tarantool that lacks a part of the private API which the module uses.

local Declared = require('harness.declared')
local fio = require('fio')
local json = require('json')
local paths = require('harness.paths')
local process = require('harness.process')
local t = require('harness.test')

-- Removes a part, loads the module, and prints what `cfg` says in each role.
local SCRIPT = [[
    local function without_module(name)
        package.loaded[name], package.preload[name] = {}, nil
        local builtin = (rawget(package.loaded, 'internal.loaders') or {}).builtin or {}
        builtin[name] = nil
    end
    local internal = package.loaded['box.internal'] or box.internal
    REMOVAL
    local vshard, outcomes = require('vshard'), {}
    local id = 'aaaaaaaa-0000-4000-a000-000000000001'
    local instance = { uri = 'storage:secret@unix/:./storage.sock', master = true }
    local sharding = { [id:gsub('1$', '0')] = { replicas = { [id] = instance } } }
    local cfg = { sharding = sharding, box_cfg_mode = 'manual' }
    for _, role in ipairs({ 'router', 'storage' }) do
        local ok, err = pcall(vshard[role].cfg, cfg, id)
        outcomes[role] = ok and 'accepted' or tostring(err)
    end
    io.stdout:write('\n', require('json').encode(outcomes), '\n')
    io.stdout:flush()
    os.exit()
]]

-- With `box` not configured, this is as far as a `cfg` that Tarantool supports can come.
local SUPPORTED = { router = 'accepted', storage = 'box.cfg must be called first' }

local function outcomes_after(removal)
    local dir = fio.tempdir()
    t.defer(function()
        fio.rmtree(dir)
    end)
    local argv = { paths.tarantool, '-e', (SCRIPT:gsub('REMOVAL', removal)) }
    local output = process.run(argv, { env = paths.environment('ours'), dir = dir })
    return json.decode(t.ok(output:match('\n({[^\n]*})\n'), output))
end

t.test('this Tarantool has every private part that a router and a storage need', function()
    for role, outcome in pairs(outcomes_after('')) do
        t.contains(outcome, SUPPORTED[role])
    end
end)

for _, case in ipairs({
    { 'box.internal.call_loadproc', 'internal.call_loadproc = nil', storage = true },
    {
        'box.internal.cfg_set_checkpoint_wal_threshold',
        'box.ctl.wal_sync, internal.cfg_set_checkpoint_wal_threshold = nil',
        storage = true,
    },
    { 'the module internal.trigger', 'without_module("internal.trigger")', storage = true },
    { 'the module msgpackffi', 'without_module("msgpackffi")', router = true },
    { 'box.internal.func_registry', 'internal.func_registry = nil', storage = true, since = 7 },
    {
        'box.internal.tuple.new',
        'box.internal.tuple.new = nil',
        router = true,
        storage = true,
        since = 0,
    },
}) do
    t.test(('without %s, cfg refuses only the roles that need it'):format(case[1]), function()
        if case.since then
            Declared.needs(3, case.since)
        end
        local outcomes = outcomes_after(case[2])
        for role, usual in pairs(SUPPORTED) do
            local refusal = ('lacks %s, which a %s needs'):format(case[1], role)
            t.contains(outcomes[role], case[role] and refusal or usual)
        end
    end)
end

t.test('without a private part of the module config, cfg refuses the roles that need it', function()
    local cluster = Declared.new()
    cluster:start({ 'west1', 'front1' })
    local code = [[
        local role, owner, field = ...
        local config = require('config')
        local cfg = config._configdata:sharding()
        owner = owner == 'config' and config or config._configdata
        local before = rawget(owner, field)
        rawset(owner, field, false)
        local ok, err = pcall(vshard[role].cfg, cfg, box.info.name)
        rawset(owner, field, before)
        return ok and 'accepted' or tostring(err)
    ]]
    for role, name in pairs({ router = 'front1', storage = 'west1' }) do
        for _, part in ipairs({
            { 'config', '_configdata', 'config._configdata' },
            { 'data', '_cconfig', 'config._configdata._cconfig' },
            { 'data', 'sharding', 'config._configdata.sharding' },
            { 'config', '_collect', role == 'storage' and 'config:_collect' },
        }) do
            local refusal = part[3] and ('lacks %s, which a %s needs'):format(part[3], role)
            t.contains(cluster:eval(name, code, role, part[1], part[2]), refusal or 'accepted')
        end
    end
end)
