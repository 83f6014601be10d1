-- The instances of this replicaset, as `box.info.replication` shows them.

local state = require('vshard.storage.state')

local members = {}

---An instance's entry. One that has never joined has none.
---@param instance vshard.Instance
---@return table?
function members.entry(instance)
    local name = state.config:names_are_keys() and instance.id
    for _, entry in pairs(box.info.replication) do
        if entry.uuid == instance.options.uuid or name and entry.name == name then
            return entry
        end
    end
end

---@param stream? table An `upstream` or a `downstream`.
---@return boolean
function members.is_flowing(stream)
    return stream ~= nil and (stream.status == 'follow' or stream.status == 'sync')
end

---The ids of the replicas that do not receive this instance's changes, and how many do.
---@return string[], integer
function members.stalled()
    local ids, following = {}, 0
    for id, instance in pairs(state.replicaset.instances) do
        if instance ~= state.instance and not instance:is_anonymous() then
            local entry = members.entry(instance)
            if entry and members.is_flowing(entry.downstream) then
                following = following + 1
            elseif entry or instance:is_down() then
                table.insert(ids, id)
            end
        end
    end
    table.sort(ids)
    return ids, following
end

---The instances whose changes Tarantool has refused as conflicting, each with its message.
---@return [string, string][]
function members.conflicts()
    local conflicts = {}
    for id, instance in pairs(state.replicaset.instances) do
        local upstream = (members.entry(instance) or {}).upstream or {}
        local message = upstream.status == 'stopped' and upstream.message or ''
        if message:find('^Duplicate key') or message:find('^Split%-Brain') then
            -- The rest may quote rows.
            table.insert(conflicts, { id, (message:gsub(' with old tuple.*', '')) })
        end
    end
    return conflicts
end

return members
