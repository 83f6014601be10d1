-- The URIs that a storage gives `box.cfg`.

local Cluster = require('harness.cluster')
local secrets = require('harness.secrets')
local t = require('harness.test')

local function sources(node)
    return node:exec(function()
        return box.cfg.replication
    end)
end

local function listen(node)
    return node:exec(function()
        return box.cfg.listen
    end)
end

t.test('socket paths reach box.cfg as they were given', function()
    local cluster = Cluster.new({ master = 'fixed' })
    cluster:describe_replicaset(1)
    local path = cluster.dir .. '/a1.sock'
    cluster.a1.config.uri = path
    cluster:start_storage(cluster.a1)
    t.eq(sources(cluster.a1), { path })
    t.eq(listen(cluster.a1), path)
end)

t.test('replication that is already as the config says is not touched', function()
    local cluster = Cluster.new({ master = 'fixed' })
    local uris = {}
    for _, node in ipairs(cluster:describe_replicaset(2)) do
        node.config.uri = Cluster.uri(('%s/%s.sock'):format(cluster.dir, node.name))
        table.insert(uris, 1, node.config.uri)
    end
    cluster.config.replication = uris
    cluster:start_replicaset(cluster.a)
    cluster.config.replication = nil
    cluster:apply()
    for _, node in ipairs(cluster.a) do
        t.eq(sources(node), uris)
        secrets.check_hidden(node:log(), Cluster.PASSWORD)
    end
end)

t.test("a URI's parameters reach box.cfg", function()
    if not require('uri').parse_many then
        t.skip('URIs have parameters from Tarantool 2.10 on')
    end
    local cluster = Cluster.new({ master = 'fixed' })
    cluster:describe_replicaset(1)
    local uri = { uri = cluster.a1.config.uri, params = { transport = 'plain' } }
    cluster.a1.config.uri = uri
    cluster:start_storage(cluster.a1)
    t.eq(sources(cluster.a1), { uri })
    t.eq(listen(cluster.a1), { uri = cluster.a1.address, params = uri.params })
end)
