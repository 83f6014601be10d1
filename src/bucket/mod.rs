//! Buckets: which one a key belongs to, and their states.

pub mod state;

/// From 1 to the cluster's `bucket_count`.
pub type BucketId = u32;

/// CRC-32C with no final inversion.
pub fn hash(key: &[u8]) -> u32 {
    !crc32c::crc32c(key)
}

/// The bucket of a key's bytes: their hash modulo the count, plus one.
pub fn id_of(key: &[u8], bucket_count: u32) -> BucketId {
    hash(key) % bucket_count.max(1) + 1
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_crc32c_without_the_final_inversion() {
        assert_eq!(super::id_of(b"123456789", u32::MAX), 0x1cf9_6d7c + 1);
        assert_eq!(super::id_of(b"123456789", 3000), 0x1cf9_6d7c % 3000 + 1);
    }
}
