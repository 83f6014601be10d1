-- Real Tarantool servers that stand in for storages, for what a storage cannot be made to do:
-- change its role without announcing it, hold an answer back, and count the questions.
--
-- On such a node the global `script` has:
--   is_master     what it says of itself; 'writable' to say what box says
--   term          its election term, if it is to tell one
--   asked         how many times it was asked
--   hold, held    whether answers wait, and how many do; an answer is decided before it waits
--   connections   how many were accepted

local Cluster = require('harness.cluster')

local scripted = {}

local function serve(options)
    local fiber = require('fiber')
    local script = { is_master = options.is_master, asked = 0, held = 0, connections = 0 }
    local errors = vshard.error
    local storage = {}

    local function is_master()
        if script.is_master == 'writable' then
            return not box.info.ro
        end
        return script.is_master
    end

    function storage._call(command)
        assert(command == 'info', 'no such command')
        local answer = { is_master = is_master() }
        if script.term then
            answer.extended =
                { term = script.term, bucket_count = options.bucket_count, is_taking_over = false }
        end
        script.asked = script.asked + 1
        script.held = script.held + 1
        while script.hold do
            fiber.sleep(0.002)
        end
        script.held = script.held - 1
        return answer
    end

    function storage.call(_, mode)
        if mode == 'write' and not is_master() then
            local code = errors.code.NON_MASTER
            return nil, errors.vshard(code, options.id, options.replicaset_id, nil)
        end
        return true, app.whoami()
    end

    function storage.bucket_stat(id)
        return { id = id, status = 'active' }
    end

    function storage.buckets_discovery()
        local buckets = {}
        for id = 1, options.bucket_count do
            buckets[id] = id
        end
        return { buckets = buckets }
    end

    rawset(_G, 'script', script)
    rawset(_G, 'vshard', { storage = storage })
    box.cfg({
        instance_uuid = options.id,
        replicaset_uuid = options.replicaset_id,
        feedback_enabled = false,
    })
    box.schema.user.create(options.user, { password = options.password, if_not_exists = true })
    box.schema.user.grant(options.user, 'super', nil, nil, { if_not_exists = true })
    box.session.on_connect(function()
        script.connections = script.connections + 1
    end)
    box.cfg({ listen = options.address })
end

-- Starts a node of the cluster as a scripted storage, or starts it again.
function scripted.start(cluster, node, is_master)
    node:spawn():exec(serve, {
        is_master = is_master,
        id = node.id,
        replicaset_id = node.replicaset.id,
        address = node.address,
        bucket_count = cluster.config.bucket_count,
        user = Cluster.USER,
        password = Cluster.PASSWORD,
    })
end

-- One auto replicaset of `size` scripted storages, of which a1 says it is the master. No router.
function scripted.cluster(size, config)
    local cluster = Cluster.new({ config = config })
    Cluster.each(cluster:describe_replicaset(size), function(node)
        scripted.start(cluster, node, node == cluster.a1)
    end)
    return cluster
end

function scripted.get(node, field)
    return node:exec(function(name)
        return rawget(_G, 'script')[name]
    end, field)
end

function scripted.set(node, field, value)
    node:exec(function(name, new)
        rawget(_G, 'script')[name] = new
    end, field, value)
end

-- Changes what the instances would say, and tells nobody.
function scripted.switch(master)
    for _, node in ipairs(master.replicaset) do
        if node ~= master and node:is_running() then
            scripted.set(node, 'is_master', false)
        end
    end
    scripted.set(master, 'is_master', true)
end

return scripted
