//! Buckets: which one a key belongs to, and their states.

pub mod set;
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

fn scramble(id: BucketId) -> u32 {
    let product = u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((product ^ (product >> 32)).wrapping_mul(product) >> 32) as u32
}

/// Tells sets of buckets apart. Those of disjoint sets add up, with wrapping, to their union's.
pub fn digest(ids: impl IntoIterator<Item = BucketId>) -> u32 {
    let step = |id: BucketId| scramble(id).wrapping_sub(scramble(id.wrapping_sub(1)));
    ids.into_iter().map(step).fold(0, u32::wrapping_add)
}

/// The digest of all of a cluster's buckets, in which the steps between ids cancel out.
fn digest_of_all(bucket_count: u32) -> u32 {
    scramble(bucket_count).wrapping_sub(scramble(0))
}

/// False if the digests of all replicasets show that not every bucket is there once. Without one
/// of them nothing can be told.
pub fn may_be_all(digests: impl IntoIterator<Item = Option<u32>>, bucket_count: u32) -> bool {
    let sum = digests.into_iter().try_fold(0_u32, |sum, one| Some(sum.wrapping_add(one?)));
    sum.is_none_or(|sum| sum == digest_of_all(bucket_count))
}

#[cfg(test)]
mod tests {
    #[test]
    fn digests_add_up_only_if_each_bucket_is_there_once() {
        let rest = super::digest(4..=100);
        for ids in (0..100 * 100).map(|n| [1, n / 100 + 1, n % 100 + 1]) {
            let is_whole = super::digest(ids).wrapping_add(rest) == super::digest_of_all(100);
            assert_eq!(is_whole, ids == [1, 2, 3] || ids == [1, 3, 2], "{ids:?}");
        }
    }

    #[test]
    fn the_hash_is_crc32c_without_the_final_inversion() {
        assert_eq!(super::id_of(b"123456789", u32::MAX), 0x1cf9_6d7c + 1);
        assert_eq!(super::id_of(b"123456789", 3000), 0x1cf9_6d7c % 3000 + 1);
    }
}
