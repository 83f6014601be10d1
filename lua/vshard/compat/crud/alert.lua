-- Why a router cannot give crud's requests their guarantees, if it cannot.

local crud = require('vshard.compat.crud')

---@param router vshard.Router
---@return string?
return function(router)
    local version, viewless = crud.version(), router.viewless
    if not version then
        return nil
    elseif not crud.is_recognised() then
        return ('this router has crud %s, not 1.7, so a write may also run twice'):format(version)
    elseif viewless and viewless.link.state == 'open' then
        return viewless.reason
    end
    for _, replicaset in pairs(router.cluster.replicasets) do
        for _, instance in pairs(replicaset.instances) do
            local view = instance.view
            if view.is_connected and not view.trouble and not view.is_ours then
                return ('instance %s runs upstream'):format(instance.label)
            end
        end
    end
end
