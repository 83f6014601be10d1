-- What needs no cluster: errors, constants, and the helpers that other packages require.

local probe = require('compat.probe')
local samples = require('harness.samples')

local errors = probe.functions('error', vshard.error)

local probes = {}

-- How many fields each error takes, where it takes any.
local FIELDS = {
    [1] = 'BUCKET_ALREADY_EXISTS NO_SUCH_REPLICASET MISSING_MASTER NO_ROUTE_TO_BUCKET '
        .. 'HIGH_REPLICATION_LAG UNREACHABLE_REPLICA UNKNOWN_BUCKETS ROUTER_ALREADY_EXISTS '
        .. 'BUCKET_IS_LOCKED INVALID_CFG BUCKET_IS_PINNED STORAGE_REF_ADD STORAGE_REF_USE '
        .. 'STORAGE_REF_DEL STORAGE_IS_DISABLED ROUTER_IS_DISABLED BUCKET_GC_ERROR '
        .. 'ROUTER_CFG_IS_IN_PROGRESS VHANDSHAKE_NOT_COMPLETE',
    [2] = 'MOVE_TO_SELF TRANSFER_IS_IN_PROGRESS UNREACHABLE_REPLICASET UNREACHABLE_MASTER '
        .. 'REPLICASET_IN_BACKOFF BUCKET_IS_CORRUPTED BUCKET_INVALID_UPDATE '
        .. 'INSTANCE_NAME_MISMATCH MASTER_NOT_SYNCED',
    [3] = 'WRONG_BUCKET NON_MASTER',
    [4] = 'BUCKET_RECV_DATA_ERROR',
}

function probes.errors()
    probe.fields('error', vshard.error).code('all codes')
    for count, names in pairs(FIELDS) do
        for name in names:gmatch('%S+') do
            errors.vshard(name, vshard.error.code[name], unpack({ 11, 22, 33, 44 }, 1, count))
        end
    end
    local non_empty = errors.vshard('NON_EMPTY', vshard.error.code.NON_EMPTY)
    probe.see(
        'the words that tt looks for',
        string.match,
        non_empty.message,
        'already bootstrapped'
    )
    errors.vshard('an unknown code', 31)
    probe.see('error.alert: a name and a text', function()
        local alert = vshard.error.alert(vshard.error.code.MISSING_MASTER, 'boom')
        return #alert, alert[1], alert[2]:match('boom'), getmetatable(alert).__serialize
    end)
    for kind, err in pairs(samples.errors) do
        errors.is_timeout(kind, errors.make(kind, type(err) == 'table' and table.copy(err) or err))
    end
    errors.make('nothing')
    errors.make('a number', 5)
    errors.box('a chain', samples.errors.chained)
    errors.is_timeout('its own timeout', errors.timeout('new'))
    errors.is_timeout('a box timeout', box.error.new(box.error.TIMEOUT))
    errors.is_timeout('a system timeout', { type = 'TimedOut' })
    errors.is_timeout('a net.box timeout', vshard.error.make('Timeout exceeded'))
    errors.from_string('a printed error', tostring(non_empty))
    errors.from_string('other JSON', '{"code": 1}')
    errors.from_string('not JSON', 'boom')
end

function probes.constants()
    probe.fields('vshard', vshard)._VERSION('a field')
    local consts = probe.fields('consts', vshard.consts)
    for name in
        (
            'VERSION BUCKET BUCKET_EVENT STATUS STATIC_ROUTER_NAME DEFAULT_BUCKET_COUNT '
            .. 'DEFAULT_FAILOVER_PING_TIMEOUT DEFAULT_REBALANCER_DISBALANCE_THRESHOLD '
            .. 'DEFAULT_REBALANCER_MAX_RECEIVING DEFAULT_REBALANCER_MAX_SENDING '
            .. 'DEFAULT_SCHED_MOVE_QUOTA DEFAULT_SCHED_REF_QUOTA '
            .. 'CALL_TIMEOUT_MIN CALL_TIMEOUT_MAX DEFAULT_SYNC_TIMEOUT TIMEOUT_INFINITY'
        ):gmatch('%S+')
    do
        consts[name]('a field')
    end
    for _, name in ipairs({ 'router', 'storage', 'error', 'consts' }) do
        probe.see(
            ('vshard.%s: its own path'):format(name),
            rawequal,
            vshard[name],
            require('vshard.' .. name)
        )
    end
end

function probes.helpers()
    local hash = probe.functions('hash', require('vshard.hash'))
    for i, key in ipairs({ '', 'text', 1, -1.5, 2ULL ^ 63, true, {}, { 1, 'two', 3LL } }) do
        hash.strcrc32(i, key)
        hash.mpcrc32(i, key)
    end
    for case, replicasets in pairs({
        weights = { a = { weight = 1 }, b = { weight = 2 }, c = { weight = 0 } },
        pins = { { weight = 1, pinned_count = 20 }, { weight = 1 }, { weight = 1 } },
    }) do
        probe.see('calculate_etalon_balance: ' .. case, function()
            require('vshard.replicaset').calculate_etalon_balance(replicasets, 30)
            local counts = {}
            for key, replicaset in pairs(replicasets) do
                counts[key] = replicaset.etalon_bucket_count
            end
            return counts
        end)
    end
    local version = require('vshard.version')
    for _, text in ipairs({
        _TARANTOOL,
        '1.2.3',
        '2.10.0-beta2-86-gc9673f3',
        '3.0.0-entrypoint',
        '2.11.1-0-g96877bd-r579',
        '1.2.3.4-rc-5',
        '1.2',
    }) do
        probe.see('version.parse: ' .. text, function()
            local parsed = version.parse(text)
            return parsed, tostring(parsed), parsed < version.new(2, 10, 0, 'rc', 1, 0)
        end)
    end
    local heap = probe.methods(
        'heap',
        require('vshard.heap').new(function(a, b)
            return a.key < b.key
        end)
    )
    local items = { { key = 3 }, { key = 1 }, { key = 2 } }
    for i, item in ipairs(items) do
        heap.push(i, item)
    end
    heap.top('three items')
    heap.remove('the last', items[3])
    heap.remove_try('again', items[3])
    heap.pop('two items')
    heap.count('one item')
    heap.remove_top('one item')
    heap.top('empty')
end

return probes
