-- A cluster of real processes that lasts for one test.
--
-- Replicasets are called a, b, c, ... and their instances a1, a2, ...; ids sort in that order.
-- `cluster.a1` is a node, `cluster.a` a replicaset, and `cluster.config` the table that they
-- were given. Edit it, or `cluster.a.config` and `cluster.a1.config` inside it, and `apply()`.

local Node = require('harness.node')
local fiber = require('fiber')
local fio = require('fio')
local paths = require('harness.paths')
local t = require('harness.test')
local ffi = require('ffi')

ffi.cdef('int getpid(void);')

local Cluster = {}
Cluster.__index = Cluster

Cluster.USER = 'storage'
Cluster.PASSWORD = 'hunter2-secret'

-- Each test process has a loopback address of its own, so suites never compete for a port.
local pid = ffi.C.getpid()
local HOST = ('127.%d.%d.%d'):format(64 + bit.rshift(pid, 16), bit.rshift(pid, 8) % 256, pid % 256)
local last_port = 3300

function Cluster.free_address()
    last_port = last_port + 1
    return HOST .. ':' .. last_port
end

function Cluster.uri(address)
    return ('%s:%s@%s'):format(Cluster.USER, Cluster.PASSWORD, address)
end

-- a to z, then aa, ab and so on.
local function letters(number)
    if number == 0 then
        return ''
    end
    return letters(math.floor((number - 1) / 26)) .. string.char(97 + (number - 1) % 26)
end

-- Runs `fn(item)` for all items at once, and raises the first error.
function Cluster.each(items, fn)
    local fibers, failure = {}, nil
    for i, item in ipairs(items) do
        fibers[i] = fiber.new(fn, item)
        fibers[i]:set_joinable(true)
    end
    for _, worker in ipairs(fibers) do
        local ok, err = worker:join()
        failure = failure or not ok and err
    end
    if failure then
        error(failure, 0)
    end
end

-- An empty cluster. Options:
--   master   'auto' (default) or 'fixed'
--   kind     'ours' (default), 'previous', 'first', 'upstream', or a table of those by node name;
--            the environment's STORAGES changes the default for storages
--   engine   of the space `kv`
--   config   root options
function Cluster.new(options)
    local self = setmetatable({
        options = options or {},
        dir = fio.tempdir(),
        nodes = {},
        storages = {},
        routers = {},
        replicasets = {},
        config = {
            sharding = {},
            bucket_count = 30,
            replication_timeout = 0.2,
            replication_connect_timeout = 10,
            replication_connect_quorum = 0,
            memtx_memory = 512 * 1024 * 1024,
        },
    }, Cluster)
    -- A Tarantool that was built without the feedback daemon refuses its option.
    if box.internal.feedback_daemon then
        self.config.feedback_enabled = false
    end
    for key, value in pairs(self.options.config or {}) do
        self.config[key] = value
    end
    t.defer(function(failed)
        self:destroy(failed)
    end)
    return self
end

-- A running, bootstrapped cluster with one router, `cluster.router`. Beside those of `new`:
--   replicasets   their sizes, {2, 2} by default
--   bootstrap     false to create no buckets
--   prepare       a function that edits the cluster before anything starts
function Cluster.start(options)
    options = options or {}
    local self = Cluster.new(options)
    for _, size in ipairs(options.replicasets or { 2, 2 }) do
        self:describe_replicaset(size)
    end
    if options.prepare then
        options.prepare(self)
    end
    Cluster.each(self.replicasets, function(replicaset)
        self:start_replicaset(replicaset)
    end)
    self:add_router('router')
    if options.bootstrap ~= false then
        t.wait('the bootstrap', function()
            return self.router:call('vshard.router.bootstrap', { timeout = 10 })
        end)
        self:sync()
    end
    return self
end

function Cluster.needs_previous()
    if not fio.path.exists(paths.previous .. '/build/5.1') then
        t.skip('the previous release is not built: `make previous` needs it in the git history')
    end
end

function Cluster:add_node(name, default_kind)
    local kind = self.options.kind
    if type(kind) == 'table' then
        kind = kind[name]
    end
    kind = kind or default_kind
    if kind == 'upstream' then
        t.needs('VSHARD_UPSTREAM')
    elseif kind == 'first' then
        t.needs('VSHARD_FIRST')
    elseif kind == 'previous' then
        Cluster.needs_previous()
    end
    local node = Node.new(name, self.dir .. '/' .. name, kind)
    self[name] = node
    table.insert(self.nodes, node)
    return node
end

-- Adds a replicaset to the config and starts nothing. Its first instance will be the master.
function Cluster:describe_replicaset(size)
    local number = #self.replicasets + 1
    local replicaset = {
        name = letters(number),
        id = ('%08x-0000-4000-a000-000000000000'):format(number),
        config = { replicas = {}, master = self.options.master ~= 'fixed' and 'auto' or nil },
    }
    for i = 1, size do
        local node = self:add_node(replicaset.name .. i, os.getenv('STORAGES'))
        node.id = ('%08x-0000-4000-a000-%012x'):format(number, i)
        node.address = Cluster.free_address()
        node.replicaset = replicaset
        node.config = { uri = Cluster.uri(node.address), name = node.name }
        if self.options.master == 'fixed' then
            node.config.master = i == 1
        end
        replicaset[i] = node
        replicaset.config.replicas[node.id] = node.config
        table.insert(self.storages, node)
    end
    self[replicaset.name] = replicaset
    self.replicasets[number] = replicaset
    self.config.sharding[replicaset.id] = replicaset.config
    return replicaset
end

-- Starts a storage, or starts it again on its files. In an auto replicaset it comes up
-- read-only unless `writable`.
function Cluster:start_storage(node, writable)
    local config = table.deepcopy(self.config)
    if node.replicaset.config.master == 'auto' then
        config.read_only = not writable
    end
    node:spawn():call('vshard.storage.cfg', config, node.id)
end

function Cluster:start_replicaset(replicaset)
    Cluster.each(replicaset, function(node)
        self:start_storage(node, node == replicaset[1])
    end)
    replicaset[1]:exec(function(user, engine)
        app.create_space('kv', engine)
        box.schema.user.grant(user, 'read,write,execute', 'universe', nil, { if_not_exists = true })
    end, Cluster.USER, self.options.engine)
    self:sync(replicaset)
end

-- Starts one more replicaset. The others learn of it at the next `apply`.
function Cluster:add_replicaset(size)
    local replicaset = self:describe_replicaset(size)
    self:start_replicaset(replicaset)
    return replicaset
end

function Cluster:add_router(name, config)
    local node = self:add_node(name)
    table.insert(self.routers, node)
    node:spawn():call('vshard.router.cfg', config or self.config)
    return node
end

-- Gives the config to the running routers and storages, or to the listed nodes alone.
function Cluster:apply(nodes)
    for _, group in ipairs(nodes and { nodes } or { self.routers, self.storages }) do
        Cluster.each(group, function(node)
            if node:is_running() then
                local role = node.id and 'storage' or 'router'
                node:call('vshard.' .. role .. '.cfg', self.config, node.id)
            end
        end)
    end
end

-- Waits until the running instances of a replicaset, or of each one, hold the same data.
function Cluster:sync(replicaset)
    for _, members in ipairs(replicaset and { replicaset } or self.replicasets) do
        t.wait('replication in ' .. members.name, function()
            local first
            for _, node in ipairs(members) do
                if node:is_running() then
                    local vclock = node:exec(function()
                        local parts = {}
                        for id = 1, 31 do
                            parts[id] = tostring(box.info.vclock[id] or 0)
                        end
                        return table.concat(parts, ' ')
                    end)
                    first = first or vclock
                    t.eq(vclock, first)
                end
            end
            return true
        end)
    end
end

function Cluster:set_writable(node, writable)
    node:exec(function(read_only)
        box.cfg({ read_only = read_only })
    end, not writable)
end

-- A planned switch to `master`. In a fixed replicaset only the storages get the new config.
function Cluster:switch(master)
    local replicaset = master.replicaset
    local is_auto = replicaset.config.master == 'auto'
    local others = {}
    for _, node in ipairs(replicaset) do
        if not is_auto then
            node.config.master = node == master
        end
        if node ~= master and node:is_running() then
            table.insert(others, node)
        end
    end
    if not is_auto then
        self:apply(others)
        self:apply({ master })
        return
    end
    for _, node in ipairs(others) do
        self:set_writable(node, false)
    end
    self:sync(replicaset)
    self:set_writable(master, true)
end

-- Ends every process. After a failure the logs are kept.
function Cluster:destroy(keep_files)
    for _, node in ipairs(self.nodes) do
        node:kill()
    end
    if keep_files then
        print('        logs are in ' .. self.dir)
    else
        fio.rmtree(self.dir)
    end
end

return Cluster
