-- Sharding for Tarantool. Outside Tarantool there is no storage, and the rest works.

local consts = require('vshard.consts')

return {
    _VERSION = consts.VERSION,
    consts = consts,
    error = require('vshard.error'),
    metrics = require('vshard.metrics'),
    rebalancer = require('vshard.rebalancer'),
    router = require('vshard.router'),
}
