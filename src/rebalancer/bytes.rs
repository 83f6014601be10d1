//! Which buckets to move so that replicasets hold bytes by their weights.
//!
//! Outside a drain, every move lowers the sum of `load² / weight`. No replicaset both gives and
//! takes in one plan, so that holds whichever of its moves are carried out. While sizes stay the
//! same, then, no run of plans comes back to where it has been, even if each is cut short.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use serde::Serialize;

use super::balance::{Loads, level};
use super::plan::{Move, Plan};
use super::size::{BucketSize, Size, SizeList};
use crate::bucket::BucketId;
use crate::config::{Config, ReplicasetId};

/// A replicaset is left alone within this part of its ideal, or a larger threshold.
const TOLERANCE: f64 = 0.1;
/// A plan goes on to the first of these parts of the tolerance that costs at most `EXTRA` times
/// what the tolerance itself would, or else to the last. The margin is what lets it rest.
const AIMS: [f64; 3] = [0.2, 0.5, 0.8];
const EXTRA: f64 = 1.1;
/// A plan that brings nobody within the tolerance must change somebody by this part of its ideal.
const WORTH: f64 = 0.02;
/// A move must gain this part of its size; or the second, if it is the way to a later, full gain.
const GAIN: f64 = 0.5;
const FIRST_GAIN: f64 = 0.1;
/// A giver keeps to one taker until that is fuller than the emptiest by this part of its ideal. So
/// it has few routes, and its buckets can travel in batches.
const LOYALTY: f64 = 0.02;
/// A cluster with fewer bytes for each replicaset is taken to have the rest spread evenly over
/// its buckets. So an empty one is balanced by their number, and a few rows move nothing.
const LEAST_BYTES: f64 = 256.0 * 1024.0;
/// What is left after so many rounds is for the next plan.
const ROUNDS: usize = 8;

/// A replicaset that is not listed is empty.
pub type Holdings = BTreeMap<ReplicasetId, SizeList>;

/// The buckets that one replicaset sends to another, largest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Shipment {
    pub from: ReplicasetId,
    pub to: ReplicasetId,
    pub buckets: Vec<BucketId>,
    #[serde(flatten)]
    pub size: Size,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct BytePlan {
    /// In bytes.
    pub ideal: BTreeMap<ReplicasetId, u64>,
    /// By source, and then by destination.
    pub moves: Vec<Shipment>,
}

impl BytePlan {
    pub fn in_counts(&self, config: &Config, loads: &Loads) -> Plan {
        let step = |s: &Shipment| Move {
            from: s.from.clone(),
            to: s.to.clone(),
            count: s.buckets.len() as u32,
        };
        Plan::of_moves(config, loads, self.moves.iter().map(step).collect())
    }
}

/// A replicaset that is not locked.
struct Member<'a> {
    id: &'a ReplicasetId,
    weight: f64,
    is_free: bool,
    /// What cannot leave: its pinned buckets, or all once no move has been found.
    floor: f64,
    first_load: f64,
    load: f64,
    ideal: f64,
    buckets: u32,
}

impl Member<'_> {
    fn is_draining(&self) -> bool {
        self.weight == 0.0
    }

    fn can_take(&self) -> bool {
        self.is_open() && self.load >= self.first_load
    }

    fn can_give(&self) -> bool {
        self.is_free && self.load <= self.first_load
    }

    fn is_open(&self) -> bool {
        self.is_free && !self.is_draining()
    }

    /// What it holds beyond its ideal and a margin.
    fn excess(&self, margin: f64) -> f64 {
        let kept = if self.is_draining() { self.floor } else { self.ideal * (1.0 + margin) };
        if self.can_give() { (self.load - kept).max(0.0) } else { 0.0 }
    }

    /// Negative where it lacks nothing.
    fn room(&self, margin: f64) -> f64 {
        self.ideal * (1.0 - margin) - self.load
    }

    fn lack(&self, margin: f64) -> f64 {
        if self.can_take() { self.room(margin).max(0.0) } else { 0.0 }
    }

    fn is_off(&self, load: f64, tolerance: f64) -> bool {
        self.is_open() && (load - self.ideal).abs() > self.ideal * tolerance
    }

    /// How much closer a move brings the two, for each byte that it moves.
    fn gain(&self, taker: &Self, cost: f64) -> f64 {
        let to_even =
            (self.load * taker.weight - taker.load * self.weight) / (self.weight + taker.weight);
        (to_even - (to_even - cost).abs()) / cost
    }
}

/// A bucket that is not pinned.
struct Piece<'a> {
    bucket: &'a BucketSize,
    cost: f64,
    home: u32,
    at: u32,
}

struct Planner<'a> {
    members: Vec<Member<'a>>,
    /// Largest first.
    pieces: Vec<Piece<'a>>,
    tolerance: f64,
}

/// The members that can take buckets, the one with the highest key first.
struct Takers(BinaryHeap<(i64, Reverse<usize>)>);

impl Takers {
    fn new(members: &[Member], key: impl Fn(&Member) -> Option<f64>) -> Self {
        let takers = members.iter().enumerate().filter(|(_, member)| member.can_take());
        Self(takers.filter_map(|(i, member)| Some((key(member)? as i64, Reverse(i)))).collect())
    }

    /// Keys only fall, so each is brought up to date when it comes first. One that has begun to
    /// give drops out.
    fn first(&mut self, members: &[Member], key: impl Fn(&Member) -> f64) -> Option<usize> {
        loop {
            let (stored, Reverse(index)) = *self.0.peek()?;
            let fresh = key(&members[index]) as i64;
            if !members[index].can_take() {
                self.0.pop();
            } else if fresh < stored {
                self.0.peek_mut()?.0 = fresh;
            } else {
                return Some(index);
            }
        }
    }
}

fn shift(members: &mut [Member], piece: &mut Piece, to: usize) {
    let giver = &mut members[piece.at as usize];
    (giver.load, giver.buckets) = (giver.load - piece.cost, giver.buckets - 1);
    let taker = &mut members[to];
    (taker.load, taker.buckets) = (taker.load + piece.cost, taker.buckets + 1);
    piece.at = to as u32;
}

impl<'a> Planner<'a> {
    fn total(&self, of: impl Fn(&Member) -> f64) -> f64 {
        self.members.iter().map(of).sum()
    }

    fn set_ideals(&mut self) {
        let shares = self.members.iter().map(|member| (member.weight, member.floor));
        let level = level(self.total(|member| member.load), shares.collect());
        self.members.iter_mut().for_each(|m| m.ideal = m.floor.max(m.weight * level));
    }

    /// The least that must move to bring everyone within a margin.
    fn volume(&self, margin: f64) -> f64 {
        self.total(|member| member.excess(margin)).max(self.total(|member| member.lack(margin)))
    }

    /// The narrowest margin, up to `widest`, beyond which the members have no more than `volume`.
    fn margin(&self, volume: f64, widest: f64, beyond: impl Fn(&Member, f64) -> f64) -> f64 {
        let (mut narrow, mut wide) = (0.0, widest);
        for _ in 0..24 {
            let middle = (narrow + wide) / 2.0;
            let is_enough = self.total(|member| beyond(member, middle)) <= volume;
            *if is_enough { &mut wide } else { &mut narrow } = middle;
        }
        wide
    }

    /// Goes through the buckets from the largest down, and moves each that its owner can spare and
    /// the emptiest member has room for. One that its owner cannot keep goes even if it overfills
    /// that member, which passes smaller ones on in the next plan.
    fn sweep(&mut self, aim: f64) -> bool {
        let volume = self.volume(aim);
        let above = self.margin(volume, aim, |member, margin| member.excess(margin));
        let below = self.margin(volume, aim, |member, margin| member.lack(margin));
        let Self { members, pieces, tolerance } = self;
        let mut takers = Takers::new(members, |member| Some(member.room(below)));
        let mut kept: Vec<_> = members.iter().map(|member| member.floor).collect();
        let mut last_taker = vec![None; members.len()];
        let (mut small, mut has_moved) = (vec![0.0; members.len()], false);
        for piece in pieces.iter().filter(|p| p.cost <= members[p.at as usize].ideal * TOLERANCE) {
            small[piece.at as usize] += piece.cost;
        }
        for piece in pieces.iter_mut().take_while(|piece| piece.cost > 0.0) {
            let Some(emptiest) = takers.first(members, |member| member.room(below)) else { break };
            let is_as_good = |&last: &usize| {
                let (room, most) = (members[last].room(below), members[emptiest].room(below));
                piece.cost <= room && room >= most - members[last].ideal * LOYALTY
            };
            let to = last_taker[piece.at as usize].filter(is_as_good).unwrap_or(emptiest);
            let (giver, taker, cost) = (&members[piece.at as usize], &members[to], piece.cost);
            let with_it = kept[piece.at as usize] + cost;
            let gains = |least| giver.gain(taker, cost) >= least;
            let fits = || cost <= giver.excess(above) && cost <= taker.room(below) && gains(GAIN);
            let must_go = || {
                let can_pass_on = cost <= taker.room(-*tolerance) + small[to];
                let there = (kept[to] + cost) * (1.0 + *tolerance);
                with_it > giver.ideal * (1.0 + *tolerance)
                    && giver.excess(*tolerance) > 0.0
                    && taker.load < taker.ideal
                    && there * giver.weight < with_it * taker.weight
                    && gains(if can_pass_on { FIRST_GAIN } else { GAIN })
            };
            if giver.is_draining() || fits() || must_go() {
                last_taker[piece.at as usize] = Some(to);
                shift(members, piece, to);
                has_moved = true;
            }
            kept[piece.at as usize] += cost;
        }
        has_moved
    }

    /// Where buckets are too coarse for the sweep, those who still lack too much get the smallest
    /// ones of whoever is above its ideal.
    fn top_up(&mut self, aim: f64) -> bool {
        let Self { members, pieces, tolerance } = self;
        let lack = |member: &Member| (member.lack(*tolerance) > 0.0).then(|| member.room(aim));
        let (mut takers, mut has_moved) = (Takers::new(members, lack), false);
        for piece in pieces.iter_mut().rev().filter(|piece| piece.cost > 0.0) {
            let Some(to) = takers
                .first(members, |member| member.room(aim))
                .filter(|&to| members[to].lack(aim) > 0.0)
            else {
                break;
            };
            let giver = &members[piece.at as usize];
            let can_spare = giver.excess(0.0) > 0.0 && giver.room(*tolerance) + piece.cost <= 0.0;
            if can_spare && giver.gain(&members[to], piece.cost) >= GAIN {
                shift(members, piece, to);
                has_moved = true;
            }
        }
        has_moved
    }

    /// Whoever is too full and can give nothing keeps what it has, and the others share the rest.
    fn accept_the_stuck(&mut self) -> bool {
        let is_stuck = |m: &&mut Member| m.is_open() && m.excess(self.tolerance) > 0.0;
        self.members.iter_mut().filter(is_stuck).map(|m| m.floor = m.load).count() > 0
    }

    /// A drain's empty buckets even out the numbers of buckets.
    fn drain_the_empty(&mut self) {
        let Self { members, pieces, .. } = self;
        let key = |member: &Member| -1024.0 * f64::from(member.buckets + 1) / member.weight;
        let mut takers = Takers::new(members, |member| Some(key(member)));
        for piece in pieces.iter_mut().rev().take_while(|piece| piece.cost == 0.0) {
            if let Some(to) =
                takers.first(members, key).filter(|_| members[piece.at as usize].is_draining())
            {
                shift(members, piece, to);
            }
        }
    }

    fn run(&mut self) {
        self.set_ideals();
        let is_drained = |piece: &Piece| self.members[piece.at as usize].is_draining();
        let has_drain = self.pieces.iter().any(is_drained);
        if !has_drain && self.volume(self.tolerance) == 0.0 {
            return;
        }
        self.pieces.sort_unstable_by_key(|p| (Reverse(p.cost.to_bits()), p.bucket.id));
        let [.., widest] = AIMS;
        for _ in 0..ROUNDS {
            // Once there is a plan, it leaves nobody at the edge of the tolerance.
            let has_begun = self.members.iter().any(|member| member.load != member.first_load);
            let least = self.volume(self.tolerance);
            if self.volume(self.tolerance * if has_begun { widest } else { 1.0 }) == 0.0 {
                break;
            }
            let is_cheap = |part: &f64| self.volume(part * self.tolerance) <= least * EXTRA;
            let aim = AIMS.into_iter().find(is_cheap).unwrap_or(widest) * self.tolerance;
            if !(self.sweep(aim) | self.top_up(aim)) && !self.accept_the_stuck() {
                break;
            }
            self.set_ideals();
        }
        self.drain_the_empty();
        let is_helped = |m: &Member| {
            let has_changed = (m.load - m.first_load).abs() >= m.ideal * WORTH;
            m.is_off(m.first_load, self.tolerance)
                && (has_changed || !m.is_off(m.load, self.tolerance))
        };
        if !has_drain && !self.members.iter().any(is_helped) {
            self.pieces.clear();
        }
    }

    fn shipments(&self) -> Vec<Shipment> {
        let mut routes: BTreeMap<_, (Vec<_>, Size)> = BTreeMap::new();
        for piece in self.pieces.iter().filter(|piece| piece.at != piece.home) {
            let (buckets, size) = routes.entry((piece.home, piece.at)).or_default();
            buckets.push(piece.bucket.id);
            *size = size.plus(piece.bucket.size);
        }
        let id = |index: u32| self.members[index as usize].id.clone();
        let shipment =
            |((from, to), (buckets, size))| Shipment { from: id(from), to: id(to), buckets, size };
        routes.into_iter().map(shipment).collect()
    }
}

/// Only the free replicasets give and take, though the others count for the ideals.
pub fn plan_bytes(
    config: &Config,
    holdings: &Holdings,
    is_free: impl Fn(&ReplicasetId) -> bool,
) -> BytePlan {
    let held = |id| holdings.get(id).map_or(&[][..], |list| &list.0);
    let bytes = |id| holdings.get(id).map_or(0, SizeList::bytes);
    let mut ideal: BTreeMap<_, _> =
        config.sharding.keys().map(|id| (id.clone(), bytes(id))).collect();
    let unlocked = || config.sharding.iter().filter(|(_, replicaset)| !replicaset.lock);
    let heaviest = unlocked().map(|(_, replicaset)| replicaset.weight).fold(0.0, f64::max);
    let count: usize = unlocked().map(|(id, _)| held(id).len()).sum();
    if heaviest == 0.0 || count == 0 {
        return BytePlan { ideal, moves: Vec::new() };
    }
    let total: f64 = unlocked().map(|(id, _)| ideal[id] as f64).sum();
    let missing = LEAST_BYTES * unlocked().filter(|(_, r)| r.weight > 0.0).count() as f64 - total;
    let padding = (missing.max(0.0) / count as f64).ceil();

    let tolerance = TOLERANCE.max(config.rebalancer_disbalance_threshold / 100.0);
    let mut planner = Planner { members: Vec::new(), pieces: Vec::with_capacity(count), tolerance };
    for (home, (id, replicaset)) in (0..).zip(unlocked()) {
        let (is_free, mut load, mut floor) = (is_free(id), 0.0, 0.0);
        for bucket in held(id) {
            let cost = bucket.size.bytes as f64 + padding;
            load += cost;
            if bucket.is_pinned {
                floor += cost;
            } else if is_free {
                planner.pieces.push(Piece { bucket, cost, home, at: home });
            }
        }
        let (weight, buckets) = (replicaset.weight / heaviest, held(id).len() as u32);
        let member =
            Member { id, weight, is_free, floor, first_load: load, load, ideal: 0.0, buckets };
        planner.members.push(member);
    }
    planner.run();
    let unpadded = total / (total + padding * count as f64);
    ideal.extend(planner.members.iter().map(|m| (m.id.clone(), (m.ideal * unpadded) as u64)));
    BytePlan { ideal, moves: planner.shipments() }
}
