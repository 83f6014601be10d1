-- A router's routes and its choice of instances, as the protocols in src/router reach them: the
-- functions behind `Cluster` in src/router/cluster.rs. They yield only where they say so.

local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local network = require('vshard.cluster.network')
local pursuit = require('vshard.router.pursuit')

---@class vshard.Peer
---@field link vshard.Link
---@field is_replica boolean
---@field is_auto boolean
---@field is_ours? boolean
---@field tried? string[] The ids of the instances to try last.

local common = { spawn = driver.spawn, cancel = host.cancel }

---@param ticket integer
---@param job function
---@param ... any
local function complete(ticket, job, ...)
    native.complete(ticket, pcall(job, ...))
end

---@param ticket integer It gets the job's first result, or the error that it raises.
---@param job function
---@param ... any
---@return any fiber
function common.in_fiber(ticket, job, ...)
    return host.spawn('vshard.request', complete, ticket, job, ...)
end

---@param link vshard.Link
function common.note_timeout(link)
    local replicaset = link.instance.replicaset
    replicaset.cluster.native:note_timeout(replicaset.id, link.instance.id)
end

---@param err any
---@param is_raised boolean
---@return string
function common.failure_of(err, is_raised)
    return is_raised and (call.classify_raised(err)) or call.failure_of(err)
end

---@return vshard.Error
function common.reply_timeout()
    return errors.make(host.reply_timeout())
end

---@param replicaset_id string
---@param cause vshard.Error
---@return vshard.Error
function common.backoff_error(replicaset_id, cause)
    return errors.new('REPLICASET_IN_BACKOFF', replicaset_id, cause)
end

---@param link vshard.Link
---@param is_write boolean
---@return vshard.Peer
local function peer_of(link, is_write)
    local instance = link.instance
    return {
        link = link,
        is_replica = not is_write and instance ~= instance.replicaset.master,
        is_auto = instance.replicaset.is_auto,
        is_ours = instance.view.is_ours,
    }
end

---@param router vshard.Router
---@return table<string, any>
local function make_functions(router)
    local cluster, routes = router.cluster, router.routes
    ---@type table<string, any>
    local functions = network({}, cluster)
    for name, func in pairs(common) do
        functions[name] = func
    end
    functions.cluster = cluster

    ---@return integer
    function functions.bucket_count()
        return #routes.map
    end

    ---@return string[]?, vshard.Error?
    function functions.replicasets()
        if cluster.is_stopped then
            return nil, errors.new('ROUTER_IS_DISABLED', 'router is not configured')
        end
        local ids = {}
        for id in pairs(cluster.replicasets) do
            ids[#ids + 1] = id
        end
        return ids
    end

    ---The link of a single call's fast path, if it is open and suits every protocol.
    ---@param id string
    ---@param is_write boolean
    ---@return vshard.Peer?
    function functions.usual_peer(id, is_write)
        local replicaset = cluster.replicasets[id]
        local link = replicaset and replicaset[is_write and 'write_link' or 'read_link']
        if link and (is_write or link.instance.view.is_ours) then
            return peer_of(link, is_write)
        end
    end

    ---It yields.
    ---@param id string
    ---@param request table A `Mode` of src/router/cluster.rs.
    ---@param tried string[]
    ---@param deadline number
    ---@return vshard.Peer
    function functions.peer(id, request, tried, deadline)
        local replicaset = cluster.replicasets[id] or error(errors.new('NO_SUCH_REPLICASET', id), 0)
        request.func, request.deadline, request.is_internal = '', deadline, true
        for _, instance_id in ipairs(tried) do
            if replicaset.instances[instance_id] then
                choice.pass_over(request, replicaset.instances[instance_id])
            end
        end
        local link, err = choice.link(replicaset, request)
        local peer = peer_of(link or error(err, 0), request.is_write)
        peer.tried = {}
        for instance in pairs(request.tried or {}) do
            table.insert(peer.tried, instance.id)
        end
        return peer
    end

    ---It yields.
    ---@param id string
    ---@param deadline number
    function functions.await_news(id, deadline)
        if cluster.replicasets[id] then
            cluster.replicasets[id]:wait(deadline)
        end
    end

    ---It yields.
    ---@param buckets integer[]
    ---@param is_write boolean
    ---@param deadline number
    ---@return table<string, integer[]>
    function functions.locate(buckets, is_write, deadline)
        local groups = {}
        for _, bucket in ipairs(buckets) do
            local replicaset, err = routes.map[bucket] or nil, nil
            if not replicaset then
                local request =
                    { func = '', bucket = bucket, is_write = is_write, deadline = deadline }
                replicaset, err = pursuit.find(router, request)
            end
            local id = replicaset and replicaset.id or error(err, 0)
            groups[id] = groups[id] or {}
            table.insert(groups[id], bucket)
        end
        return groups
    end

    ---@param moves [integer, string?][]
    function functions.set_routes(moves)
        for _, move in ipairs(moves) do
            routes:set(move[1], cluster:find(move[2]))
        end
    end

    return functions
end

---The router keeps them until it gets another cluster, or this file is loaded again.
---@param router vshard.Router
---@return table<string, any>
return function(router)
    local functions = router.functions
    if
        not functions
        or functions.cluster ~= router.cluster
        or functions.in_fiber ~= common.in_fiber
    then
        functions = make_functions(router)
        router.functions = functions
    end
    return functions
end
