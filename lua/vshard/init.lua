-- Sharding for Tarantool. Outside Tarantool there is no storage, and the rest works.

local release_check = require('vshard.release_check')

release_check.before('vshard')

local consts = require('vshard.consts')
local host = require('vshard.host')

-- A storage makes this table the global `vshard`, unless the application has set one.
local vshard = require('vshard.reload').keep('package', {})

vshard._VERSION = consts.VERSION
vshard.NULL = host.NULL
vshard.consts = consts
vshard.error = require('vshard.error')
vshard.extension = host.extension
vshard.metrics = require('vshard.metrics')
vshard.rebalancer = require('vshard.rebalancer')
vshard.router = require('vshard.router')
vshard.storage = host.is_tarantool and require('vshard.storage') or nil

return release_check.after(vshard)
