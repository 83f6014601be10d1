-- The role `roles.vshard`: its `roles_cfg` holds the options that Tarantool's `sharding` section
-- has no place for. `vshard.declarative` has put them in force before Tarantool applies the role.

local declarative = require('vshard.declarative')

local role = { validate = declarative.check_role }

function role.apply()
    if not declarative.cluster_config() then
        error("the options are not in force: vshard cannot read this Tarantool's cluster config", 0)
    end
end

---The reload that removes the role has configured vshard without its options already.
function role.stop() end

return role
