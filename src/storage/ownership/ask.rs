//! Fetches another master's records of some buckets.

use std::time::Duration;

use crate::bucket::BucketId;
use crate::bucket::state::Record;
use crate::protocol::error::Result;
use crate::protocol::network::{Link, Network};
use crate::protocol::peers::Peers;
use crate::protocol::time::seconds;
use crate::protocol::wait::Wait;
use crate::protocol::wire::{
    BucketRecords, BucketsDiscovery, DiscoveryOptions, RECORDS_AT_ONCE, RecoveryBucketStat,
};

const ANSWER_TIME: Duration = seconds(3.0);

/// `ids` are in order. Our masters also tell of the records that they have lately deleted.
pub async fn records_of<N: Network>(
    network: &N,
    link: &N::Link,
    ids: &[BucketId],
) -> Result<Vec<(BucketId, Record)>> {
    if !link.is_ours() {
        return from_upstream(network, link, ids).await;
    }
    let mut records = Vec::new();
    for page in ids.chunks(RECORDS_AT_ONCE) {
        let question = BucketRecords { ids: page.to_vec() };
        records.extend(network.ask(link, network.after(ANSWER_TIME), question).await?.records);
    }
    Ok(records)
}

/// Upstream tells of one record at a time, so it is asked only about those that it lists as its own.
async fn from_upstream<N: Network>(
    network: &N,
    link: &N::Link,
    ids: &[BucketId],
) -> Result<Vec<(BucketId, Record)>> {
    let (mut records, mut next) = (Vec::new(), ids.first().copied());
    while let Some(from) = next {
        let question = BucketsDiscovery { options: DiscoveryOptions { from } };
        let page = network.ask(link, network.after(ANSWER_TIME), question).await?;
        for id in page.buckets.into_iter().filter(|id| ids.binary_search(id).is_ok()) {
            let deadline = network.after(ANSWER_TIME);
            let stat = network.ask(link, deadline, RecoveryBucketStat { id }).await?;
            records.extend(stat.map(|stat| (id, Record::new(stat.status, stat.generation))));
        }
        next = page.next_from.filter(|next| *next > from);
    }
    Ok(records)
}
