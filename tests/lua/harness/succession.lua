-- What the tests of a change of master share.

local t = require('harness.test')

local succession = {}

-- Gives each storage `raise(bucket)`, which adds one to that bucket's counter and returns it.
function succession.install(cluster)
    for _, node in ipairs(cluster.storages) do
        node:exec(function()
            rawset(_G, 'raise', function(bucket)
                local count = (app.get(bucket) or 0) + 1
                app.put(bucket, bucket, count)
                return count
            end)
        end)
    end
end

-- Calls the master that has `bucket` as crud does, with no reference.
function succession.call_directly(cluster, bucket, func, ...)
    return cluster.router:exec(function(id, name, args)
        return vshard.router.route(id):callrw(name, args, { timeout = 30 })
    end, bucket, func, { ... })
end

-- The messages of the cluster's alerts, by name.
function succession.alerts(cluster)
    local messages = {}
    for _, alert in ipairs(cluster.router:call('vshard.router.cluster_status').alerts) do
        messages[alert.name] = (messages[alert.name] or '') .. alert.message .. '\n'
    end
    return messages
end

function succession.wait_alert(cluster, name)
    return t.wait('the alert ' .. name, function()
        local alerts = succession.alerts(cluster)
        return alerts[name], alerts
    end)
end

function succession.wait_no_alerts(cluster)
    t.wait('the alerts to go', function()
        local alerts = succession.alerts(cluster)
        return next(alerts) == nil, alerts
    end)
end

-- The text of a storage's own alert, or nil.
function succession.own_alert(node, name)
    for _, alert in ipairs(node:call('vshard.storage.info').alerts) do
        if alert[1] == name then
            return alert[2]
        end
    end
end

return succession
