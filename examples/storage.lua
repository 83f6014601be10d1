-- A storage: it holds some of the buckets, and the functions that work on their rows.
--
--   tarantool storage.lua INSTANCE REPLICASETS master|replica

local fio = require('fio')

package.path = fio.dirname(fio.abspath(arg[0])) .. '/?.lua;' .. package.path

local config = require('topology')
local name, replicasets, role = arg[1], arg[2], arg[3]

-- Routers call `vshard.storage.*` by name, so it must be a global.
_G.vshard = require('vshard')

-- The application. A router calls these for a bucket, which cannot move while they run.
-- A transactional function commits together with its result, which `retry` can then give again.
_G.put_user = _G.vshard.storage.transactional(function(id, bucket_id, user_name)
    box.space.users:insert({ id, bucket_id, user_name })
    return true
end)

function _G.get_user(id)
    local user = box.space.users:get(id)
    return user and user.name
end

local function find_id(cfg)
    for _, replicaset in pairs(cfg.sharding) do
        for id, instance in pairs(replicaset.replicas) do
            if instance.name == name then
                return id
            end
        end
    end
end

-- Calls box.cfg, sets up replication, and creates the user of the instance's URI.
local cfg = config(replicasets)
assert(fio.mktree(name))
cfg.memtx_dir, cfg.wal_dir, cfg.vinyl_dir = name, name, name
cfg.read_only = role ~= 'master'
_G.vshard.storage.cfg(cfg, find_id(cfg))

-- To change the cluster, call `cfg` again with the new table.
function _G.reconfigure(new_replicasets)
    local new_cfg = config(new_replicasets)
    _G.vshard.storage.cfg(new_cfg, find_id(new_cfg))
end

if role == 'master' then
    box.once('users', function()
        local users = box.schema.space.create('users', {
            format = { { 'id', 'unsigned' }, { 'bucket_id', 'unsigned' }, { 'name', 'string' } },
        })
        users:create_index('id')
        -- An index of this name makes the space sharded: its rows move with their buckets.
        users:create_index('bucket_id', { parts = { 'bucket_id' }, unique = false })

        -- The demo promotes and reconfigures instances as this user.
        box.schema.user.create('operator', { password = 'secret' })
        box.schema.user.grant('operator', 'super')
    end)
end
