-- Clusters that serve the space `kv` through crud, and whose routers hear of no move by themselves.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')
local transfers = require('harness.transfers')

local stage = {}

function stage.serve(node)
    node:exec(function()
        require('crud').init_storage({ async = false })
    end)
end

-- Gives a router `app.crud(name, ...)`, which calls crud on `kv` and returns errors as texts.
function stage.route(router)
    router:exec(function()
        local crud = require('crud')
        crud.init_router()
        function app.crud(name, ...)
            local result, err = crud[name]('kv', ...)
            if err and name:find('_many$') then
                for i, one in ipairs(err) do
                    err[i] = { text = one.err, id = one.operation_data and one.operation_data[1] }
                end
                return result and result.rows, err
            end
            return type(result) == 'table' and result.rows or result, err and err.err
        end
    end)
    return router
end

-- Takes the options of `Cluster.start`.
function stage.start(options)
    t.needs('CRUD_LUA_PATH')
    options.config = options.config or {}
    options.config.rebalancer_mode = 'off'
    local cluster = Cluster.start(options)
    for _, replicaset in ipairs(cluster.replicasets) do
        for _, node in ipairs(replicaset) do
            cluster:sync(replicaset)
            stage.serve(node)
        end
    end
    probe.wait_discovery(cluster.router)
    stage.route(cluster.router):call('vshard.router.discovery_set', 'off')
    return cluster
end

-- Calls crud with time to spare, unless the options, which come last, have a timeout.
function stage.try(router, name, ...)
    local options = select(-1, ...)
    options.timeout = options.timeout or 30
    return router:call('app.crud', name, ...)
end

function stage.must(router, name, ...)
    local result, err = stage.try(router, name, ...)
    t.eq(err, nil, name)
    return result
end

-- Moves a bucket, and waits until nothing of it is left behind.
function stage.move(cluster, bucket, from, to)
    transfers.must_send(transfers.master(from), bucket, to)
    transfers.wait_holding(transfers.master(from), bucket, 'absent', 0)
    cluster:sync()
end

-- The ids of a storage's rows, or of the given ones, in order.
function stage.ids(source)
    local rows = source.exec
            and source:exec(function()
                return box.space.kv:select({}, { limit = 1e6 })
            end)
        or source
    local ids = {}
    for i, row in ipairs(rows) do
        ids[i] = row[1]
    end
    table.sort(ids)
    return ids
end

return stage
