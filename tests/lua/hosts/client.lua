-- A user's script that runs unchanged in every host. It ends with the router still running.
--
--   client.lua return|exit REPLICASET MASTER MASTER_URI REPLICA REPLICA_URI

local vshard = require('vshard')

local ending, replicaset, master, master_uri, replica, replica_uri =
    arg[1], arg[2], arg[3], arg[4], arg[5], arg[6]
local config = {
    bucket_count = 30,
    feedback_enabled = false,
    sharding = {
        [replicaset] = {
            master = 'auto',
            replicas = { [master] = { uri = master_uri }, [replica] = { uri = replica_uri } },
        },
    },
}
local patient = { timeout = 30 }

local function report(name, value, err)
    print(name .. ' = ' .. tostring(value) .. (err and ' ' .. tostring(err) or ''))
end

report('loaded from', package.searchpath('vshard.native', package.cpath))
report('has storage', vshard.storage ~= nil)
report('rebalancer', vshard.rebalancer.select(config, { [replicaset] = replica }).instance)
report('bad config', select(2, pcall(vshard.router.cfg, { sharding = {}, bucket_count = -1 })))

vshard.router.cfg(config)
local bucket_id = vshard.router.bucket_id_strcrc32('123456789')
report('bucket', bucket_id)
local hashes = {}
for _, key in ipairs({ 0, -0.0, 7, -300, 2 ^ 31, 2 ^ 53, 1e19, 1.5, 'key', { 1, 'a', 2.0 } }) do
    table.insert(hashes, vshard.router.bucket_id_strcrc32(key))
    table.insert(hashes, vshard.router.bucket_id_mpcrc32(key))
end
report('hashes', table.concat(hashes, ' '))
report('write', vshard.router.callrw(bucket_id, 'app.put', { 1, bucket_id, ending }, patient))
report('value', vshard.router.callrw(bucket_id, 'app.get', { 1 }, patient))
report('replica', vshard.router.callre(bucket_id, 'app.echo', { 'echo' }, patient))
report('failure', select(2, vshard.router.callrw(bucket_id, 'error', { 'on purpose' }, patient)))

report('before', vshard.router.callrw(bucket_id, 'app.whoami', {}, patient))
report('resigned', vshard.router.callrw(bucket_id, 'app.hand_over', {}, patient))
report('after', vshard.router.callrw(bucket_id, 'app.whoami', {}, patient))

-- Tarantool's event loop would run on.
if ending == 'exit' or _TARANTOOL then
    os.exit(0)
end
