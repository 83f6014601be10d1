//! Every size limit, with its reason. Beyond a limit comes an error that names it.

const MIB: usize = 1024 * 1024;

/// A request or a reply. Tarantool itself stops at 2 GiB.
pub const MESSAGE_BYTES: usize = 1024 * MIB;

/// A reply to the runtime's own questions, which take a few hundred bytes.
pub const CONTROL_MESSAGE_BYTES: usize = 64 * MIB;

/// Requests waiting to be written to one connection, so that a frozen peer cannot take all
/// of the router's memory. One larger request is still accepted by an empty queue.
pub const QUEUED_BYTES: usize = 256 * MIB;

/// Requests in flight on one connection. Their slot numbers travel in the request id.
pub const REQUESTS_IN_FLIGHT: usize = 1 << 20;

/// Calls in one `callrw_many` or `callro_many`. A storage holds all their results until it answers.
pub const CALLS_IN_BATCH: usize = 10_000;

/// Nesting of a value. Decoders recurse, and a fiber's stack is 512 KiB.
/// Tarantool's encoder stops at 128.
pub const VALUE_DEPTH: usize = 160;

/// Nesting of a config. The deepest option is six levels down.
pub const CONFIG_DEPTH: usize = 32;

/// Values in a config: fifty times what 1,000 replicasets of three take.
pub const CONFIG_VALUES: usize = 1_000_000;

/// Bytes of a config's strings. Lua shares one string among many places, and a copy does not.
pub const CONFIG_BYTES: usize = 64 * MIB;

/// Buckets in a cluster. A router keeps eight bytes for each.
pub const BUCKET_COUNT: u32 = 50_000_000;

/// Bytes of a URI. Finding its reading takes time that grows with the square of this.
pub const URI_BYTES: usize = 4096;

/// Buckets that one replicaset sends at a time; upstream's limit for the option.
pub const SENDING_BUCKETS: u32 = 15;

/// Rows in a batch of several buckets. All of them refuse writes until the last has arrived.
pub const BATCH_ROWS: u64 = 4000;

/// A batch's buckets times its rows: how many writes it holds up, times for how long.
pub const BATCH_COST: u64 = 4 * BATCH_ROWS;

/// Keys from the log that a transfer has yet to look up, and their bytes. It holds them in memory.
pub const CHANGED_KEYS: usize = 1_000_000;
pub const CHANGED_KEY_BYTES: usize = 64 * MIB;

/// The file of late writes, so that a job which never stops cannot fill the disk.
pub const LATE_WRITE_BYTES: usize = 64 * MIB;

/// An idempotency key. Each receipt holds its own.
pub const KEY_BYTES: usize = 256;

/// The result that a receipt holds. A larger one reaches its first caller, and no repeat.
pub const RESULT_BYTES: usize = 64 * 1024;

/// Seconds for which a call is sent again. Its receipt must last as long, whatever its timeout.
pub const RETRY_SECONDS: f64 = 3600.0;

/// Seconds for which an idempotency key can be remembered.
pub const KEY_SECONDS: f64 = 7.0 * 86_400.0;
