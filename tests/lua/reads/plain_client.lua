-- Uses sessions, batches and `map_callro` in a Lua that is not Tarantool, and prints what it found.
--
--   plain_client.lua CONFIG_AS_LUA TOKEN

local vshard = require('vshard')

local router = vshard.router.new('plain', assert(load('return ' .. arg[1]))())
local PATIENT, ON_REPLICAS = { timeout = 30 }, { timeout = 30, prefer_replica = true }

local session = assert(router:session(arg[2]))
print('handed over', assert(session:callre(1, 'app.read', { 1 }, PATIENT))[1])
assert(session:callrw(1, 'app.put', { 1, 1, _VERSION }, PATIENT))
print('own', assert(session:callbre(1, 'app.read', { 1 }, PATIENT))[1])
print('damaged', select(2, router:session('damaged')).name)

local results, errors = router:callrw_many({
    { 2, 'app.echo', { 'two' } },
    { 3, 'error', { 'boom' } },
    { 4, 'app.echo', { print } },
    { 30, 'app.echo' },
    { 30, 'app.echo', { 30 } },
}, PATIENT)
print('batch', results[1], errors[2].message, errors[3].message, results[4], errors[4], results[5])

local names = {}
for _, result in pairs(assert(router:map_callro('app.whoami', {}, ON_REPLICAS))) do
    table.insert(names, result[1])
end
table.sort(names)
print('map', table.concat(names, ' '))
print('token', session:token())
