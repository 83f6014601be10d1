-- A cluster that Tarantool 3 runs from a cluster config, for one test.
--
-- It has the storages `east` (east1 and east2, under `failover: manual`) and `west` (west1), and
-- the router `front1`. `cluster.config` is the file as a table: edit it, and `reload()`.

local Cluster = require('harness.cluster')
local fio = require('fio')
local netbox = require('net.box')
local paths = require('harness.paths')
local process = require('harness.process')
local t = require('harness.test')
local yaml = require('yaml')

local Declared = {}
Declared.__index = Declared

-- Whether the Tarantool that runs the tests is of this release or a later one.
function Declared.is_at_least(major, minor)
    local own_major, own_minor = _TARANTOOL:match('^(%d+)%.(%d+)')
    return own_major * 100 + own_minor >= major * 100 + minor
end

function Declared.needs(major, minor)
    if not Declared.is_at_least(major, minor) then
        t.skip(('it needs Tarantool %d.%d'):format(major, minor))
    end
end

-- Starts nothing.
function Declared.new()
    Declared.needs(3, 0)
    require('log').level(1) -- net.box reports every attempt to reconnect
    local self = setmetatable({ dir = fio.tempdir(), running = {} }, Declared)
    t.defer(function(failed)
        for name in pairs(self.running) do
            self:kill(name)
        end
        if failed then
            print('        logs are in ' .. self.dir)
        else
            fio.rmtree(self.dir)
        end
    end)
    self.file = self.dir .. '/cluster.yaml'
    self.config = yaml.decode(([[
credentials:
  users:
    storage: {password: PASSWORD, roles: [sharding]}
    tester: {password: PASSWORD, roles: [super]}
iproto:
  listen: [{uri: 'unix/:DIR/{{ instance_name }}.sock'}]
  advertise: {peer: {login: tester}, sharding: {login: storage}}
feedback: {enabled: false}
replication: {timeout: 0.25}
sharding: {bucket_count: 30}
groups:
  storages:
    sharding: {roles: [storage]}
    replicasets:
      east: {replication: {failover: manual}, leader: east1, instances: {east1: {}, east2: {}}}
      west: {instances: {west1: {}}}
  routers:
    sharding: {roles: [router]}
    replicasets:
      front: {instances: {front1: {}}}
]]):gsub('%u+', { PASSWORD = Cluster.PASSWORD, DIR = self.dir }) .. '')
    self.east = self.config.groups.storages.replicasets.east
    self.west = self.config.groups.storages.replicasets.west
    self.front = self.config.groups.routers.replicasets.front
    return self
end

function Declared:save()
    local file = assert(io.open(self.file, 'w'))
    file:write(yaml.encode(self.config))
    file:close()
end

-- `script` runs in each instance before it reads the file.
function Declared:start(names, script)
    self:save()
    for _, name in ipairs(names) do
        local argv = { paths.tarantool, '--name', name, '--config', self.file, '-e', script or '' }
        local redirect = ('>>%s.log 2>&1'):format(name)
        self.running[name] = {
            handle = process.spawn(argv, self.dir, redirect, { env = paths.environment('ours') }),
            connection = netbox.connect(('unix/:%s/%s.sock'):format(self.dir, name), {
                user = 'tester',
                password = Cluster.PASSWORD,
                reconnect_after = 0.1,
                wait_connected = false,
            }),
        }
    end
    for _, name in ipairs(names) do
        t.wait(name .. ' to be ready', function()
            local status = self:eval(name, 'return require("config"):info().status')
            return status == 'ready' or status == 'check_warnings', status
        end, 60)
    end
end

-- With SIGKILL unless told otherwise. Returns how the process ended.
function Declared:kill(name, signal)
    local instance = self.running[name]
    self.running[name] = nil
    instance.connection:close()
    instance.handle:signal(require('popen').signal[signal or 'SIGKILL'])
    local status = process.wait(instance.handle, 30)
    instance.handle:close()
    return status
end

function Declared:eval(name, code, ...)
    return self.running[name].connection:eval(code, { ... }, { timeout = 30 })
end

function Declared:reload()
    self:save()
    for name in pairs(self.running) do
        self:eval(name, 'require("config"):reload()')
    end
end

function Declared:bootstrap()
    t.wait('the bootstrap', function()
        return self:eval('front1', 'return vshard.router.bootstrap({ timeout = 10 })')
    end, 60)
end

return Declared
