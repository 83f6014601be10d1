-- The cluster of examples/production, run by the shell commands of its README and of the runbook.
-- BACKUPS=50 repeats the backup and the restore that often. The runner's limit on a suite's time
-- is then too short, so run it as `tarantool tests/lua/run.lua --suite FILE`.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local command = require('operators.command')
local ffi = require('ffi')
local fio = require('fio')
local json = require('json')
local netbox = require('net.box')
local paths = require('harness.paths')
local process = require('harness.process')
local shared = require('harness.shared')
local t = require('harness.test')

pcall(ffi.cdef, 'int kill(int, int);')

local SIGKILL, BUCKETS = 9, 1000
local HOST = Cluster.free_address():match('[^:]+')
local MEMBERS = { east = { 'east1', 'east2', 'east3' }, west = { 'west1', 'west2', 'west3' } }
-- The test looks into the instances as a user of its own.
local TESTER = '  users:\n    tester: {password: tester, roles: [super]}\n'

local function read(path)
    local file = assert(io.open(path))
    local text = file:read('*a')
    file:close()
    return text
end

local function write(path, text)
    local file = assert(io.open(path, 'w'))
    file:write(text)
    file:close()
end

-- The shell commands under a heading of a page.
local function commands(page, heading)
    local section = read(paths.root .. '/' .. page):match('\n## ' .. heading .. '\n(.-)\n## ')
    local blocks = {}
    for block in section:gmatch('```sh\n(.-)```') do
        table.insert(blocks, block)
    end
    return t.ok(blocks[1]) and table.concat(blocks)
end

local function has_ended(pid)
    local file = io.open(('/proc/%d/stat'):format(pid))
    local stat = file and file:read('*a')
    if file then
        file:close()
    end
    return not stat or stat:match('%) (%a)') == 'Z'
end

local Site = {}
Site.__index = Site

-- As the README says, an instance that Tarantool has failed to join is started again.
function Site:start_again()
    for _, log in ipairs(fio.glob(self.dir .. '/var/log/*/tarantool.log')) do
        local name = fio.basename(fio.dirname(log))
        if read(log):find("F> can't initialize storage") and fio.rename(log, log .. '.failed') then
            print(('        %s failed to join, and is started again'):format(name))
            local argv = { paths.tarantool, '--config', 'cluster.yaml', '--name', name }
            local handle =
                process.spawn(argv, self.dir, '>/dev/null 2>&1', { env = self.env, setsid = true })
            self.groups[handle.pid] = handle
        end
    end
end

-- Runs commands that may leave instances behind, and returns their output.
function Site:shell(script)
    local options = { env = self.env, setsid = true }
    local handle = process.spawn(
        { 'bash', '-e', '-o', 'pipefail', '-c', script },
        self.dir,
        '>shell.log 2>&1',
        options
    )
    self.groups[handle.pid] = true
    local status
    for _ = 1, 120 do
        status = process.wait(handle, 1)
        if status then
            break
        end
        self:start_again()
    end
    handle:close()
    local output = read(self.dir .. '/shell.log')
    t.eq(status and status.exit_code, 0, script .. output)
    return output
end

function Site:eval(name, code, ...)
    local port = read(self.dir .. '/cluster.yaml'):match(name .. ': [^\n]-:(%d+)')
    local connection = netbox.connect(HOST .. ':' .. port, { user = 'tester', password = 'tester' })
    local results = { pcall(connection.eval, connection, code, { ... }, { timeout = 60 }) }
    connection:close()
    assert(results[1], tostring(results[2]))
    return unpack(results, 2)
end

function Site:edit(pattern, replacement)
    local text, count = read(self.dir .. '/cluster.yaml'):gsub(pattern, replacement)
    t.eq(count, 1, pattern)
    write(self.dir .. '/cluster.yaml', text)
end

function Site:reload()
    for _, name in ipairs({ 'router1', unpack(MEMBERS.east) }) do
        self:eval(name, 'require("config"):reload()')
    end
    for _, name in ipairs(MEMBERS.west) do
        self:eval(name, 'require("config"):reload()')
    end
end

function Site:status()
    return (command.json({ 'status', self.dir .. '/cluster.yaml' }, self.env))
end

function Site:pid(name)
    return tonumber(read(('%s/var/run/%s/tarantool.pid'):format(self.dir, name)))
end

-- The machines are gone, with their disks.
function Site:lose(names)
    for _, name in ipairs(names) do
        local pid = self:pid(name)
        ffi.C.kill(pid, SIGKILL)
        t.wait(name .. ' to end', function()
            return has_ended(pid)
        end)
        self:shell(('rm -r var/lib/%s var/run/%s'):format(name, name))
    end
end

local running = shared(function()
    Declared.needs(3, 3)
    t.needs('CRUD_LUA_PATH')
    if select(2, process.run({ 'jq', '--version' })) ~= 0 then
        t.skip('jq is not installed')
    end
    local site =
        setmetatable({ dir = fio.tempdir(), env = paths.environment('ours'), groups = {} }, Site)
    t.defer(function(failed)
        for group in pairs(site.groups) do
            ffi.C.kill(-group, SIGKILL)
        end
        if failed then
            print('        logs are in ' .. site.dir)
        else
            process.run({ 'rm', '-rf', site.dir })
        end
    end)
    for _, name in ipairs({ 'cluster.yaml', 'schema.lua', 'client.lua' }) do
        local text = read(paths.root .. '/examples/production/' .. name)
        write(site.dir .. '/' .. name, (text:gsub('127%.0%.0%.1', HOST)))
    end
    site:edit('  users:\n', TESTER)
    assert(fio.mkdir(site.dir .. '/bin'))
    assert(fio.symlink(paths.tarantool, site.dir .. '/bin/tarantool'))
    site.env.PATH = ('%s/bin:%s:%s'):format(site.dir, fio.dirname(command.PATH), site.env.PATH)
    local start = commands('examples/production/README.md', 'Start')
    for name, value in start:gmatch('([%u_]+)=(%S+)') do
        site.env[name] = value
    end
    return site, site:shell(start)
end)

t.test('the example starts as its README says', function()
    local site, output = running()
    t.contains(output, 'Created 1000 buckets on 2 replicasets.')
    t.contains(output, 'Customer 42 is Ada')
    t.eq(site:status().alerts, {})
end)

-- Four fibers write a customer and an order at a time, and note the ids that are acknowledged.
local WRITERS = [[
    local fiber, crud = require('fiber'), require('crud')
    writes = rawget(_G, 'writes') or { last = 1000, acknowledged = {}, failures = {} }
    writes.is_on, writes.running = true, 4
    for _ = 1, writes.running do
        fiber.new(function()
            while writes.is_on do
                writes.last = writes.last + 1
                local id, opts = writes.last, { timeout = 30 }
                local _, first = crud.insert('customers', { id, box.NULL, 'c' .. id }, opts)
                local _, second = crud.insert('orders', { id, box.NULL, id, id }, opts)
                local failure = first or second
                local list = failure and writes.failures or writes.acknowledged
                table.insert(list, failure and failure.err or id)
                fiber.sleep(0.02)
            end
            writes.running = writes.running - 1
        end)
    end
]]

local STOP_WRITERS = [[
    writes.is_on = false
    while writes.running > 0 do require('fiber').sleep(0.01) end
    return writes.failures
]]

local HOLDINGS = [[
    local found = { buckets = {}, customers = {}, orders = {} }
    for _, record in box.space._bucket:pairs() do
        assert(record.status == 'active', record.status)
        table.insert(found.buckets, record.id)
    end
    for _, name in ipairs({ 'customers', 'orders' }) do
        for _, row in box.space[name]:pairs() do
            assert(box.space._bucket:get(row.bucket_id), 'a stray row')
            table.insert(found[name], row.id)
        end
    end
    return found
]]

-- For the buckets and for each space, the ids that the masters have. None may be there twice.
local function census(site)
    return t.wait('the collectors', function()
        local all = { buckets = {}, customers = {}, orders = {} }
        for id in pairs(MEMBERS) do
            for kind, ids in pairs(site:eval(site:status().replicasets[id].master, HOLDINGS)) do
                for _, one in ipairs(ids) do
                    t.eq(all[kind][one], nil, { kind, one })
                    all[kind][one] = true
                end
            end
        end
        return all
    end, 60)
end

local function check_whole(site, acknowledged)
    local all = census(site)
    for bucket = 1, BUCKETS do
        t.ok(all.buckets[bucket], bucket)
    end
    for _, id in ipairs(acknowledged) do
        t.ok(all.customers[id] and all.orders[id], id)
    end
end

local function set_weight(site, id, weight)
    site:edit('(' .. id .. ':\n *sharding: {weight: )%d+', '%1' .. weight)
end

local function set_rebalancer(site, mode)
    site:edit('(\nsharding:\n).-(  # It can)', ("%%1  rebalancer_mode: '%s'\n%%2"):format(mode))
end

local function back_up(site)
    site:shell('rm -rf backup\n' .. commands('docs/runbook.md', 'Back up the cluster'))
    return json.decode(read(site.dir .. '/backup/manifest.json'))
end

-- The runbook's first line says which replicasets.
local function restore(site, replicasets)
    local script, count = commands('docs/runbook.md', 'Restore from a backup'):gsub(
        '^ *replicasets=%b""',
        'replicasets="' .. replicasets .. '"'
    )
    t.eq(count, 1)
    return site:shell(script)
end

-- Has the fuller replicaset send its buckets away, slowly, and returns once it has begun.
local function begin_rebalancing(site)
    local counts = site:status().replicasets
    local from, to = 'east', 'west'
    if counts.west.buckets > counts.east.buckets then
        from, to = to, from
    end
    set_weight(site, from, 0)
    set_weight(site, to, 1)
    set_rebalancer(site, 'auto')
    site:edit('max_sending: %d+', 'max_sending: 2')
    site:reload()
    t.wait('the first moves', function()
        return site:status().replicasets[from].buckets < counts[from].buckets - 4
    end, 60)
    return from, to
end

t.test(
    "a backup from a rebalancing under writes restores whole, by the runbook's commands",
    function()
        local site, kept = running(), {}
        for round = 1, tonumber(os.getenv('BACKUPS')) or 1 do
            site:eval('router1', WRITERS)
            local from = begin_rebalancing(site)
            for _, id in ipairs(site:eval('router1', 'return writes.acknowledged')) do
                table.insert(kept, id)
            end
            local left = back_up(site).replicasets[from].buckets
            t.ok(left > 0 and kept[1], 'the backup came too late, or too early')
            t.eq(site:eval('router1', STOP_WRITERS), {})
            site:eval('router1', 'writes.acknowledged = {}')
            site:lose(MEMBERS.east)
            site:lose(MEMBERS.west)
            -- So that the buckets stay as the backup has them.
            set_rebalancer(site, 'off')
            restore(site, 'east west')
            check_whole(site, kept)
            t.contains(site:shell('vshard doctor cluster.yaml'), 'no problem')
            t.eq(site:status().replicasets[from].buckets, left)
            t.wait('the marks to go', function()
                return #fio.glob(site.dir .. '/var/lib/*/vshard_restored') == 0
            end)
            if os.getenv('BACKUPS') then
                print(
                    ('        round %d: %d buckets had yet to move, %d ids checked'):format(
                        round,
                        left,
                        #kept
                    )
                )
                io.stdout:flush()
            end
        end
    end
)

t.test('one replicaset is restored alone, and the repair ends with a clean status', function()
    local site = running()
    site:eval('router1', WRITERS)
    local from, to = begin_rebalancing(site)
    local acknowledged = site:eval('router1', 'return writes.acknowledged')
    local left = back_up(site).replicasets[from].buckets
    t.wait('more moves', function()
        return site:status().replicasets[from].buckets < left - 10
    end, 60)
    t.eq(site:eval('router1', STOP_WRITERS), {})
    site:lose(MEMBERS[from])
    set_weight(site, from, 1)
    restore(site, from)
    site:reload()
    local file = site.dir .. '/cluster.yaml'
    local saved = site.dir .. '/saved.msgpack'
    local output, code = command.run(
        { 'doctor', file, '--repair', '--yes', '--save', saved, '--stuck-after', '1' },
        site.env
    )
    t.contains(output, ('keep the copy on %s, and delete the copy on %s'):format(to, from))
    t.eq(code, 0, output)
    site:shell('vshard wait cluster.yaml --timeout 200 && vshard status cluster.yaml')
    check_whole(site, acknowledged)
    t.eq(select(2, command.run({ 'load', file, saved }, site.env)), 0)
end)

t.test('the example stops as its README says', function()
    local site, pids = running(), {}
    for _, path in ipairs(fio.glob(site.dir .. '/var/run/*/tarantool.pid')) do
        table.insert(pids, tonumber(read(path)))
    end
    t.eq(#pids, 7)
    site:shell(commands('examples/production/README.md', 'Stop'))
    for _, pid in ipairs(pids) do
        t.wait('the instances to end', function()
            return has_ended(pid)
        end)
    end
end)
