-- Sharding for Tarantool. Outside Tarantool there is no storage, and the rest works.

local release_check = require('vshard.release_check')

release_check.before('vshard')

local consts = require('vshard.consts')
local host = require('vshard.host')

return release_check.after({
    _VERSION = consts.VERSION,
    NULL = host.NULL,
    consts = consts,
    error = require('vshard.error'),
    extension = host.extension,
    metrics = require('vshard.metrics'),
    rebalancer = require('vshard.rebalancer'),
    router = require('vshard.router'),
    storage = host.is_tarantool and require('vshard.storage') or nil,
})
