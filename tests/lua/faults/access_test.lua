-- Who may call a storage, and how much it says in its log.

local Cluster = require('harness.cluster')
local net_box = require('net.box')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')

local cluster = shared(function()
    local started = Cluster.start({ replicasets = { 1, 1 } })
    started.a1:call('box.schema.user.create', 'visitor', { password = 'visitor' })
    return started
end)

-- The storage's functions and its commands, as it has them now: a new one is tested unasked.
local function surface(node)
    return node:exec(function()
        local functions, commands = {}, {}
        for name, value in pairs(vshard.storage) do
            functions[#functions + 1] = type(value) == 'function' and name or nil
        end
        local run = require('vshard.storage.call.commands')
        for i = 1, debug.getinfo(run).nups do
            local name, value = debug.getupvalue(run, i)
            for command in pairs(name == 'commands' and value or {}) do
                table.insert(commands, command)
            end
        end
        return functions, commands
    end)
end

local function connect(node, user, password)
    local connection = net_box.connect(node.address, { user = user, password = password })
    t.defer(function()
        connection:close()
    end)
    t.ok(connection:is_connected(), connection.error)
    return connection
end

local function check_denied(connection, func, args)
    local ok, err = pcall(connection.call, connection, func, args)
    t.eq({ ok, err.code }, { false, box.error.ACCESS_DENIED }, { func, args, tostring(err) })
end

t.test('neither guest nor a user without rights can call any function or command', function()
    local node = cluster().a1
    local functions, commands = surface(node)
    t.ok(#functions > 30 and #commands > 25, { functions, commands })
    for _, connection in ipairs({ connect(node), connect(node, 'visitor', 'visitor') }) do
        for _, name in ipairs(functions) do
            check_denied(connection, 'vshard.storage.' .. name, { 1 })
        end
        for _, name in ipairs(commands) do
            check_denied(connection, 'vshard.storage._call', { name })
        end
        t.eq(connection.space._bucket, nil)
    end
    local member = connect(node, Cluster.USER, Cluster.PASSWORD)
    t.eq(member:call('vshard.storage._call', { 'info' }).is_master, true)
end)

t.test('a router whose user has no rights is told so, and runs nothing', function()
    local config = table.deepcopy(cluster().config)
    config.sharding[cluster().b.id] = nil
    config.sharding[cluster().a.id].replicas[cluster().a1.id].uri = 'visitor:visitor@'
        .. cluster().a1.address
    local router, bucket = cluster():add_router('visitor', config), probe.bucket(cluster().a1)
    t.wait('the refusal', function()
        local _, err = probe.call(router, 'callrw', bucket, 'app.put', { 1, bucket, 'x' })
        t.contains(err.message, 'denied')
        return true
    end)
    t.eq(cluster().a1:call('app.get', 1), nil)
    router:kill()
end)

local function lines_with(node, part)
    return select(2, node:log():gsub(part, ''))
end

t.test('a master that changes a hundred times fills no log, which says that it left out', function()
    local router, node = cluster().router, cluster().b1
    local before = { lines_with(router, 'vshard: '), lines_with(node, 'vshard: ') }
    for _ = 1, 50 do
        cluster():set_writable(node, false)
        probe.wait_no_master(router, cluster().b)
        cluster():set_writable(node, true)
        probe.wait_master(router, node)
    end
    local lines = lines_with(router, 'vshard: ') - before[1]
    t.ok(lines > 0 and lines < 50, lines)
    t.ok(lines_with(node, 'vshard: ') - before[2] < 110)
    t.contains(router:log(), 'more like this are left out')
    t.contains(node:log(), 'more like this are left out')
end)

t.test('thousands of failing calls write next to nothing in the log', function()
    local router, bucket = cluster().router, probe.bucket(cluster().b1)
    local before = lines_with(router, '\n')
    cluster().b1:kill()
    local failures = router:exec(function(id)
        local count = 0
        require('vshard.parallel')(require('fun').range(100):totable(), function()
            for _ = 1, 30 do
                local result = vshard.router.callrw(id, 'app.whoami', {}, { timeout = 0.01 })
                count = count + (result and 0 or 1)
            end
        end)
        return count
    end, bucket)
    t.eq(failures, 3000)
    t.ok(lines_with(router, '\n') - before < 20)
end)
