//! The file to which a repair saves rows, and `vshard load`, which writes them back.
//!
//! It is a sequence of MessagePack values: the string `HEAD`, and then for each batch of rows the
//! array `[replicaset, bucket id, space, [row, ...]]`. Rows are byte for byte as they were stored.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use serde_json::json;
use vshard::bucket::BucketId;
use vshard::config::ReplicasetId;
use vshard::iproto::scan;
use vshard::limits::MESSAGE_BYTES;
use vshard::protocol::error::Code;
use vshard::protocol::network::Network;
use vshard::protocol::peers::Peers;
use vshard::protocol::wait::Wait;
use vshard::protocol::wire::{BucketRecords, LoadRows, Loaded, Rows};
use vshard::runtime::survey::block_on;
use vshard::status::alert::counted;
use vshard::text::printable;

use crate::commands::{Failure, Outcome, Output, create_file};
use crate::file::{LoadError, Source};
use crate::ids::Ids;
use crate::masters::Masters;

const HEAD: &[u8] = b"\xb3vshard saved rows 1";
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Writer {
    file: File,
    pub rows: u64,
}

impl Writer {
    pub fn create(path: &Path) -> Result<Self, Failure> {
        let mut file = create_file(path)?;
        file.write_all(HEAD)?;
        // The file's name must outlast a power cut too.
        File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()?;
        Ok(Self { file, rows: 0 })
    }

    pub fn add(
        &mut self,
        from: &ReplicasetId,
        id: BucketId,
        space: &str,
        rows: &[&[u8]],
    ) -> io::Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut bytes = Vec::new();
        rmp::encode::write_array_len(&mut bytes, 4)?;
        rmp::encode::write_str(&mut bytes, from.as_str())?;
        rmp::encode::write_uint(&mut bytes, id.into())?;
        rmp::encode::write_str(&mut bytes, space)?;
        rmp::encode::write_array_len(&mut bytes, rows.len() as u32)?;
        bytes.extend(rows.concat());
        self.rows += rows.len() as u64;
        self.file.write_all(&bytes)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

struct Batch {
    bucket: BucketId,
    space: String,
    rows: Rows,
}

/// Holds one batch in memory at a time.
struct Reader {
    file: BufReader<File>,
    pending: Vec<u8>,
}

impl Reader {
    fn open(path: &Path) -> io::Result<Self> {
        let (mut file, mut head) =
            (BufReader::with_capacity(1 << 20, File::open(path)?), Vec::new());
        file.by_ref().take(HEAD.len() as u64).read_to_end(&mut head)?;
        if head != HEAD {
            return Err(io::Error::other("`vshard doctor --repair` did not write it"));
        }
        Ok(Self { file, pending: Vec::new() })
    }

    fn parse(mut bytes: &[u8]) -> Option<Batch> {
        (rmp::decode::read_array_len(&mut bytes).ok()? == 4).then_some(())?;
        scan::string(&mut bytes)?;
        let bucket = scan::unsigned(&mut bytes)?.try_into().ok()?;
        let space = String::from_utf8(scan::string(&mut bytes)?.to_vec()).ok()?;
        rmp::decode::read_array_len(&mut bytes).ok()?;
        Some(Batch { bucket, space, rows: Rows::from(bytes) })
    }

    fn next(&mut self) -> io::Result<Option<Batch>> {
        let damaged = |how| io::Error::other(format!("it is {how}"));
        loop {
            if let Some(value) = scan::value(&mut &self.pending[..]) {
                let (batch, length) = (Self::parse(value), value.len());
                self.pending.drain(..length);
                return batch.map(Some).ok_or_else(|| damaged("damaged"));
            }
            let more = self.file.fill_buf()?;
            if more.is_empty() && self.pending.is_empty() {
                return Ok(None);
            } else if more.is_empty() || self.pending.len() > MESSAGE_BYTES {
                return Err(damaged("cut short or damaged"));
            }
            self.pending.extend(more);
            let length = more.len();
            self.file.consume(length);
        }
    }
}

struct Loader<'a> {
    masters: Masters,
    replicasets: Vec<&'a ReplicasetId>,
    timeout: Duration,
    owners: BTreeMap<BucketId, &'a ReplicasetId>,
}

impl<'a> Loader<'a> {
    /// `None` while the bucket is on its way, or lost.
    async fn find_owner(&self, id: BucketId) -> Result<Option<&'a ReplicasetId>, String> {
        let mut owners = Vec::new();
        for &replicaset in &self.replicasets {
            let known = self
                .masters
                .request(replicaset, self.timeout, BucketRecords { ids: vec![id] })
                .await?;
            let owned = known.records.into_iter().filter(|(_, it)| it.status.is_writable());
            owners.extend(owned.map(|_| replicaset));
        }
        match owners[..] {
            [] => Ok(None),
            [owner] => Ok(Some(owner)),
            _ => Err(format!("bucket {id} has several owners: run `vshard doctor`")),
        }
    }

    /// Follows a bucket that moves meanwhile.
    async fn load(&mut self, command: LoadRows) -> Result<Loaded, String> {
        let (id, deadline) = (command.id, self.masters.after(self.timeout));
        let mut cause = "no replicaset owns it".to_owned();
        while self.masters.now() < deadline {
            let known = self.owners.remove(&id);
            if let Some(owner) = if known.is_some() { known } else { self.find_owner(id).await? } {
                let masters = &self.masters;
                let asking = async {
                    masters
                        .ask(
                            &masters.connect(owner, None, deadline).await?,
                            deadline,
                            command.clone(),
                        )
                        .await
                };
                let error = match asking.await {
                    Ok(loaded) => {
                        self.owners.insert(id, owner);
                        return Ok(loaded);
                    }
                    Err(error) => error,
                };
                cause = format!("{owner}: {}", masters.describe(&error));
                match error.code() {
                    Code::NonMaster => masters.recheck(owner),
                    Code::WrongBucket | Code::TransferIsInProgress | Code::StorageIsDisabled => {}
                    _ => break,
                }
            }
            self.masters.sleep(RETRY_PAUSE).await;
        }
        Err(format!("bucket {id}: {cause}"))
    }
}

pub fn load(
    source: &Source,
    path: &Path,
    only: &[Ids],
    replaces: bool,
    timeout: Duration,
    output: &Output,
) -> Result<Outcome, Failure> {
    let config = source.load(None)?.config;
    let unreadable = |error: io::Error| {
        format!("{} cannot be loaded: {error}", printable(path.display().to_string()))
    };
    let mut reader =
        Reader::open(path).map_err(|error| LoadError::Unreadable(unreadable(error)))?;
    let (masters, replicasets) = (Masters::new(&config), config.sharding.keys().collect());
    let (mut loader, mut total) =
        (Loader { masters, replicasets, timeout, owners: BTreeMap::new() }, Loaded::default());
    let result = block_on(async {
        while let Some(Batch { bucket: id, space, rows }) = reader.next().map_err(unreadable)? {
            if only.is_empty() || only.iter().any(|ids| ids.contains(id)) {
                let Loaded { written, skipped } =
                    loader.load(LoadRows { id, space, rows, replaces }).await?;
                total =
                    Loaded { written: total.written + written, skipped: total.skipped + skipped };
            }
        }
        Ok::<_, String>(())
    })?;
    let error = result.err();
    output.show(
        &json!({ "written": total.written, "skipped": total.skipped, "error": error }),
        |page| {
            let (written, skipped) = (counted(total.written, "row"), total.skipped);
            page.text(format!("Wrote {written}, and skipped {skipped} whose keys are taken."));
            error.iter().for_each(|error| page.text(format!("The load stopped early: {error}.")));
        },
    )?;
    Ok(if error.is_none() { Outcome::Well } else { Outcome::Problem })
}
