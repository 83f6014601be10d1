//! `vshard.storage.bucket_recv`: the destination's side of a transfer from upstream's storage.
//! That source gives its rows up after any answer that may be the last, and goes on with a new
//! master here as if nothing had happened. So each answer waits until every replica has the rows.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::Volume;
use crate::bucket::BucketId;
use crate::bucket::state::Status;
use crate::config::ReplicasetId;
use crate::storage::error::refusal;
use crate::storage::host::{Host, Rows, Time};
use crate::storage::peers::Peers;
use crate::storage::records::admission;
use crate::storage::wait::Wait;
use crate::storage::{Code, Result, Storage};

const DEFAULT_TIMEOUT: Time = 60.0;
const PROBE_TIMEOUT: Time = 1.0;
/// Recovery leaves a bucket alone for this long after a chunk, since the next is on its way.
const NEXT_CHUNK_TIME: Time = 1.0;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RecvOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_last: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Time>,
}

/// A space with some of its rows. On the wire they are an array.
#[derive(Clone, Debug, Serialize)]
pub struct Part {
    pub space: String,
    pub count: u32,
    pub rows: Rows,
}

impl Part {
    pub fn write(&self, out: &mut Vec<u8>) -> std::io::Result<()> {
        rmp::encode::write_array_len(out, 2)?;
        rmp::encode::write_str(out, &self.space)?;
        rmp::encode::write_array_len(out, self.count)?;
        out.extend_from_slice(&self.rows);
        Ok(())
    }
}

/// The host hands over the name and the array's bytes, so that the rows stay as they are.
impl<'de> Deserialize<'de> for Part {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        let (space, array) = <(String, Rows)>::deserialize(from)?;
        let mut rows = &array[..];
        let count = rmp::decode::read_array_len(&mut rows).map_err(D::Error::custom)?;
        Ok(Self { space, count, rows: Rows::from(rows) })
    }
}

impl<H: Host> Storage<H> {
    pub(in crate::storage) fn is_arriving(&self, id: BucketId) -> bool {
        let (mut heard_at, now) = (self.intakes.heard_at.borrow_mut(), self.host.now());
        heard_at.retain(|_, at| now <= *at + NEXT_CHUNK_TIME);
        heard_at.contains_key(&id)
    }

    pub(in crate::storage) async fn receive_from_upstream(
        &self,
        id: BucketId,
        from: &str,
        parts: &[Part],
        options: RecvOptions,
    ) -> Result {
        self.await_authority().await?;
        let source = self.place().find(from)?.clone();
        let _claim = self.claim(&[id])?;
        let result = self.take_parts(id, &source, parts, options).await;
        let mut heard_at = self.intakes.heard_at.borrow_mut();
        heard_at.remove(&id);
        if result.is_ok() && self.status(id) == Some(Status::Receiving) {
            heard_at.insert(id, self.host.now());
        }
        result
    }

    async fn take_parts(
        &self,
        id: BucketId,
        source: &ReplicasetId,
        parts: &[Part],
        options: RecvOptions,
    ) -> Result {
        let (reign, generation) = (self.reign(), options.generation.unwrap_or(0));
        let deadline = self.host.after(options.timeout.unwrap_or(DEFAULT_TIMEOUT));
        let is_last = options.is_last == Some(true);
        match self.host.record(id) {
            None if !is_last => self.admit(id, source, generation, deadline).await?,
            Some(r) if r.status == Status::Receiving && r.generation == generation => {}
            _ => {
                let reason = "this transfer of it is not under way here";
                return Err(refusal!(WrongBucket, id, reason, source));
            }
        }
        for Part { space, rows, .. } in parts {
            self.host.check_spaces(std::slice::from_ref(space))?;
            self.check_authority(reign)?;
            if !rows.is_empty() {
                let count = self.write(self.host.store_rows(space, id, rows, &[])).await?;
                Volume::of_rows(count, rows).add_to(&self.intakes.totals);
            }
        }
        if !parts.is_empty() || !is_last {
            self.await_replicas(deadline).await?;
        }
        self.check_authority(reign)?;
        if is_last {
            self.turn(reign, &[id], Status::Active, None).await?;
            Volume::of_buckets(1).add_to(&self.intakes.totals);
        }
        Ok(())
    }

    async fn admit(
        &self,
        id: BucketId,
        source: &ReplicasetId,
        generation: u64,
        deadline: Time,
    ) -> Result {
        let reign = self.reign();
        self.check_admission(1)?;
        // Releases that are too old send no generation. Neither does a call made by hand.
        if generation == 0
            && let Err(error) = self.host.link(source, None, self.host.after(PROBE_TIMEOUT)).await
            && error.code() == Code::PeerTooOld
        {
            return Err(error);
        }
        self.await_replicas(deadline).await?;
        let _turn = self.begin_move(deadline).await?;
        self.check_admission(1)?;
        self.change(reign, vec![admission(id, Some(source), generation)]).await
    }
}
