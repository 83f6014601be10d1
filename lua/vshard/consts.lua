-- Constants that applications and other packages read.

require('vshard.release_check').before('vshard.consts')

local native = require('vshard.native')

---@type table<string, string>
local BUCKET = {}
for status in pairs(native.statuses) do
    BUCKET[status:upper()] = status
end

-- Cartridge fills its own config from these.
local defaults = native.parse_config({ sharding = {} }, tonumber).options

return {
    -- The upstream release that this one stands in for. Tarantool 3 checks it.
    VERSION = '0.1.42',
    VSHARD_RS_VERSION = native.VERSION,

    BUCKET = BUCKET,
    BUCKET_EVENT = { GC = 'bucket_data_gc_txn', RECV = 'bucket_data_recv_txn' },
    STATUS = { GREEN = 0, YELLOW = 1, ORANGE = 2, RED = 3 },
    STATIC_ROUTER_NAME = '_static_router',

    DEFAULT_BUCKET_COUNT = defaults.bucket_count,
    DEFAULT_FAILOVER_PING_TIMEOUT = defaults.failover.ping_timeout,
    DEFAULT_REBALANCER_DISBALANCE_THRESHOLD = defaults.rebalancer_disbalance_threshold,
    DEFAULT_REBALANCER_MAX_RECEIVING = defaults.rebalancer_max_receiving,
    DEFAULT_REBALANCER_MAX_SENDING = defaults.rebalancer_max_sending,
    DEFAULT_SCHED_MOVE_QUOTA = defaults.sched_move_quota,
    DEFAULT_SCHED_REF_QUOTA = defaults.sched_ref_quota,
    DEFAULT_SYNC_TIMEOUT = defaults.sync_timeout,

    -- Rows in one transaction of a transfer, and buckets in one page of discovery.
    BUCKET_CHUNK_SIZE = 1000,
    -- Seconds: the default timeouts of a routed call and of a replicaset's read.
    CALL_TIMEOUT_MIN = 0.5,
    CALL_TIMEOUT_MAX = 64,
    TIMEOUT_INFINITY = 500 * 365 * 86400,
    DEADLINE_INFINITY = math.huge,
    -- Seconds of replication lag at which a storage's status turns yellow, orange and red.
    REPLICATION_THRESHOLD_SOFT = 1,
    REPLICATION_THRESHOLD_HARD = 5,
    REPLICATION_THRESHOLD_FAIL = 10,
}
