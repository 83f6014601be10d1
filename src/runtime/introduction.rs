//! How a router makes itself known to the storages, for the cluster's status. Its monitors put
//! its card in each check, and add its config's outline when a storage asks for that.

use std::collections::BTreeSet;
use std::sync::Mutex;

use rmpv::Value;
use serde::Serialize;

use super::lock;
use crate::config::{Config, ReplicasetId};
use crate::status::outline::Outline;
use crate::status::routers::Card;

/// An outline grows with the cluster, so only this many replicasets are given it.
const OUTLINE_KEEPERS: usize = 3;

struct Told {
    card: Card,
    outline: Value,
    keepers: BTreeSet<ReplicasetId>,
}

/// Empty on a storage.
#[derive(Default)]
pub struct Introduction(Mutex<Option<Told>>);

fn as_map(value: &impl Serialize) -> Value {
    let bytes = rmp_serde::to_vec_named(value).expect("plain data can be encoded");
    rmpv::decode::read_value(&mut &bytes[..]).expect("it has just been encoded")
}

impl Introduction {
    /// Returns whether that is news.
    pub fn set(&self, name: &str, config: &Config) -> bool {
        let (outline, mut told) = (Outline::of(config), lock(&self.0));
        let new_id = || format!("{:016x}", fastrand::u64(..));
        let card = Card {
            id: told.as_ref().map_or_else(new_id, |told| told.card.id.clone()),
            name: name.to_owned(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            digest: outline.digest(),
            interval: config.failover.interval.min(f64::from(u32::MAX)),
        };
        let is_news = told.as_ref().is_some_and(|told| told.card != card);
        let keepers = config.sharding.keys().take(OUTLINE_KEEPERS).cloned().collect();
        *told = Some(Told { card, outline: as_map(&outline), keepers });
        is_news
    }

    /// More options for `_call('info')`, which any storage that does not know them ignores.
    pub fn options(&self, replicaset: &ReplicasetId, with_outline: bool) -> Vec<(Value, Value)> {
        let Some(Told { card, outline, keepers }) = &*lock(&self.0) else { return Vec::new() };
        let mut options = vec![("router".into(), as_map(card))];
        if keepers.contains(replicaset) {
            let offer = if with_outline { outline.clone() } else { true.into() };
            options.push(("outline".into(), offer));
        }
        options
    }
}
