-- The storage as the protocols in src/storage reach it: one function for each method of the
-- traits in src/storage/host, which say which of them may yield. They decide nothing.

local buckets = require('vshard.storage.bucket.records')
local driver = require('vshard.driver')
local guard = require('vshard.storage.setup.guard')
local network = require('vshard.cluster.network')
local role = require('vshard.storage.setup.role')
local schema = require('vshard.storage.setup.schema')
local state = require('vshard.storage.state')

local instance = { ensure_schema = schema.ensure, publish = role.publish }

---@param name string
---@param id integer
function instance.spawn(name, id)
    driver.spawn(name, id, function()
        state.core:reconcile()
    end)
end

---@return boolean
function instance.may_wait()
    return not box.is_in_txn()
end

---@param ids integer[]
---@param is_all boolean
function instance.withhold(ids, is_all)
    buckets.withhold(ids, is_all)
    guard()
end

---@param ids integer[]
function instance.fence(ids)
    buckets.fenced = {}
    for _, id in ipairs(ids) do
        buckets.fenced[id] = true
    end
    guard()
end

---@param id string
---@return string?
function instance.master_of(id)
    local replicaset = state.cluster.replicasets[id]
    if replicaset then
        replicaset:demand()
    end
    return replicaset and replicaset.master and replicaset.master.id
end

---@param id string
---@return boolean
function instance.is_anonymous(id)
    return state.replicaset.instances[id]:is_anonymous() == true
end

---@param id string
---@return boolean
function instance.is_down(id)
    local other = state.replicaset.instances[id]
    return not other or other:is_down()
end

---@param id string
---@return table?
function instance.loss(id)
    local other = state.replicaset.instances[id]
    local view = other and other:is_down() and other.view
    if view and view.trouble and view.last_word then
        return { is_refused = view.trouble.is_refused == true, last_word = view.last_word }
    end
end

---@return boolean
function instance.has_requests()
    -- A replica's subscription is a request that lasts as long as its connection.
    local standing = role.count_parked() + box.info.replication_anon.count
    for _, peer in pairs(box.info.replication) do
        standing = standing + (peer.downstream and peer.downstream.status == 'follow' and 1 or 0)
    end
    return box.stat.net().REQUESTS.current > standing
end

-- The native module holds this table, so after a reload it runs the new functions.
local functions = require('vshard.reload').keep('storage.host', {})

for _, part in ipairs({
    instance,
    (require('vshard.storage.host.backups')),
    (require('vshard.storage.host.buckets')),
    (require('vshard.storage.host.log')),
    (require('vshard.storage.host.receipts')),
    (require('vshard.storage.host.replication')),
    (require('vshard.storage.host.rows')),
    (require('vshard.storage.host.promotion')),
    (require('vshard.storage.host.sizes')),
}) do
    for name, func in pairs(part) do
        functions[name] = func
    end
end

---@return table<string, function>
local function complete()
    return network(functions, state.cluster)
end

if state.cluster then
    complete()
end

return complete
