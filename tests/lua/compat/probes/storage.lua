-- A storage's own functions. Buckets 1 to 15 are on replicaset a, the others on b.

local probe = require('compat.probe')
local t = require('harness.test')

local storage = probe.functions('storage', vshard.storage)

local probes = {}

function probes.reports(_, role)
    storage.info(role)
    storage.buckets_count(role)
    storage.buckets_info(role .. ', one bucket', 15)
    storage.buckets_info(role .. ', a foreign bucket', 31)
    storage.buckets_discovery(role)
    storage.buckets_discovery(role .. ', from a bucket', { from = 14 })
    storage.is_locked(role)
    storage.module_version(role)
    storage.rebalancing_is_in_progress(role)
    storage._call(role .. ', info', 'info')
    storage._call(role .. ', health', 'info', { with_health = true, timeout = 30 })
    storage._call(role .. ', an unknown command', 'no_such_command')
    for _, service in ipairs({ 'rebalancer', 'recovery', 'garbage_collector', 'master_sync' }) do
        storage[service .. '_wakeup'](role)
    end
    probe.see('storage.sharded_spaces: ' .. role, function()
        local names = {}
        for id, space in pairs(vshard.storage.sharded_spaces()) do
            names[id] = space.name
        end
        return names
    end)
    probe.see('storage.info: the keys of its services, ' .. role, function()
        local services = {}
        for name, service in pairs(vshard.storage.info({ with_services = true }).services) do
            services[name] = {}
            for key, value in pairs(service) do
                services[name][key] = type(value)
            end
        end
        return services
    end)
    probe.see('storage.internal: ' .. role, function()
        local internal = vshard.storage.internal
        local config = internal.current_cfg
        return internal.is_enabled,
            internal.this_replica,
            internal.this_replica.uri,
            internal.replicasets,
            internal.this_replicaset,
            type(internal.rebalancer_fiber),
            { config.identification_mode, config.bucket_count, config.shard_index }
    end)
end

function probes.schema()
    probe.see('the stored schema', function()
        local indexes, functions = {}, {}
        for _, index in box.space._index:pairs({ box.space._bucket.id }) do
            indexes[index.name] = index:totable(2)
        end
        for _, func in box.space._func:pairs() do
            if func.name:startswith('vshard.') then
                local grants = box.space._priv.index.object:count({ 'function', func.id })
                functions[func.name] = { func.setuid, grants }
            end
        end
        return box.space._bucket:format(),
            indexes,
            functions,
            box.space._schema:get('vshard_version')
    end)
    probe.see('storage.exports', function()
        local exports = require('vshard.storage.exports')
        local compiled = {}
        for i, entry in ipairs(exports.log) do
            compiled[i] = { entry.version, exports.compile(entry) }
        end
        return compiled
    end)
end

function probes.references(_, role)
    for _, mode in ipairs({ 'ro', 'rw' }) do
        storage['bucket_ref' .. mode](role, 2)
        storage.buckets_info(role .. ', referenced ' .. mode, 2)
        storage['bucket_unref' .. mode](role, 2)
        storage['bucket_unref' .. mode](role .. ', once too often', 2)
        storage['bucket_ref' .. mode](role .. ', a foreign bucket', 31)
    end
    for _, mode in ipairs({ 'read', 'write', 'sideways' }) do
        local case = role .. ', ' .. mode
        storage.bucket_ref(case, 2, mode)
        storage.bucket_unref(case, 2, mode)
        storage.call(case, 2, mode, 'app.echo', { 1, 2, 3, 4 })
        storage.call(case .. ', no result', 2, mode, 'app.echo', {})
        storage.call(case .. ', raises', 2, mode, 'samples.raise', { 'chained' })
        storage.call(case .. ', a foreign bucket', 31, mode, 'app.echo', {})
    end
    storage.bucket_stat(role, 2)
    storage.bucket_stat(role .. ', a foreign bucket', 31)
    storage.bucket_stat(role .. ', no bucket')
    storage.bucket_pin(role, 3)
    storage.bucket_pin(role .. ', again', 3)
    storage.bucket_stat(role .. ', pinned', 3)
    storage.bucket_unpin(role, 3)
    storage.bucket_unpin(role .. ', again', 3)
    storage.bucket_pin(role .. ', a foreign bucket', 31)
    storage.bucket_pin(role .. ', no bucket')
end

function probes.switches()
    storage.sync('in time', 30)
    storage.sync('a bad timeout', 'x')
    t.wait('the master to catch up', vshard.storage.rebalancer_request_state)
    storage.rebalancer_request_state('idle')
    storage.rebalancer_disable('enabled')
    storage.rebalancer_request_state('disabled')
    storage.rebalancer_enable('disabled')

    storage.disable('enabled')
    storage.call('disabled', 1, 'read', 'app.echo', {})
    storage.buckets_count('disabled')
    storage._call('disabled', 'info')
    probe.see('storage.info: disabled', function()
        return vshard.storage.info().is_enabled, vshard.storage.internal.is_enabled
    end)
    storage.enable('disabled')

    for _, name in ipairs({ 'on_master_enable', 'on_master_disable', 'on_bucket_event' }) do
        local runs = 0
        local function trigger()
            runs = runs + 1
        end
        storage[name]('set', trigger)
        probe.see(name .. ' runs when it is set', tonumber, runs)
        storage[name]('list')
        storage[name]('remove', nil, trigger)
        storage[name]('remove again', nil, trigger)
        storage[name]('not a function', 5)
    end
end

function probes.transfers(ids, config)
    local patient = { timeout = 30 }
    box.space.kv:replace({ 100, 4, 'moves' })
    storage.bucket_collect('one row', 4)
    storage.bucket_collect('a foreign bucket', 31)
    storage.bucket_send('no destination', 4)
    storage.bucket_send('to itself', 4, ids.a, patient)
    storage.bucket_send('to an unknown replicaset', 5, 'nowhere', patient)
    storage.bucket_send('a foreign bucket', 31, ids.b, patient)
    vshard.storage.bucket_pin(6)
    storage.bucket_send('a pinned bucket', 6, ids.b, patient)
    storage.bucket_send('to another replicaset', 7, ids.b, patient)
    t.wait('the collector', function()
        vshard.storage.garbage_collector_wakeup()
        vshard.storage.recovery_wakeup()
        return box.space._bucket:get(7) == nil
    end)
    storage.call('a bucket that has left', 7, 'write', 'app.echo', {})
    storage.bucket_recv('from an unknown replicaset', 32, 'nowhere', {})
    storage.bucket_recv('a bucket that is here', 8, ids.b, {})
    storage.bucket_recv('an end without a beginning', 32, ids.b, {}, { is_last = true })
    storage.rebalancer_apply_routes('no routes', {})

    box.space.kv:replace({ 101, 9, 'stays' })
    box.space.kv:replace({ 102, 33, 'stray' })
    storage.bucket_delete_garbage('no bucket')
    storage.bucket_delete_garbage('an active bucket', 9)
    storage.bucket_delete_garbage('stray rows', 33)
    storage.bucket_delete_garbage('by force', 9, { force = true })
    probe.see('the rows left', function()
        return box.space.kv:get(101), box.space.kv:get(102)
    end)
    storage.bucket_force_create('no bucket')
    storage.bucket_force_create('a bucket that is here', 1)
    storage.bucket_force_drop('no bucket')
    storage.bucket_force_drop('a foreign bucket', 31)
    storage.cfg('no instance', config)
    storage.cfg('an unknown instance', config, 'nobody')
    storage.cfg('again', config, ids.a1)
end

function probes.received()
    storage.bucket_stat('a received bucket', 7)
    storage.buckets_info('a received bucket', 7)
    probe.see('the record of a received bucket', box.space._bucket.get, box.space._bucket, 7)
end

function probes.unconfigured()
    storage.call('before cfg', 1, 'read', 'app.echo', {})
    storage.info('before cfg')
    storage._call('before cfg', 'info')
end

return probes
