//! Finds the master of one auto replicaset from what its instances say.
//!
//! Instances are numbered from 0. Times are offsets from any fixed moment. After each event the
//! driver asks the instances in [`MasterSearch::take_questions`], and it calls
//! [`MasterSearch::tick`] at [`MasterSearch::deadline`].

use std::collections::BTreeSet;
use std::time::Duration;

/// How long a challenged master has to confirm, unless three round trips take longer.
pub const CONFIRMATION_TIME: Duration = Duration::from_millis(100);

/// With no master, everyone is asked again after a pause that grows between these. It serves
/// instances that cannot announce a promotion, so the others are asked only at the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// An instance's answer about its role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Role {
    pub is_master: bool,
    /// It is writable, and takes no writes yet. It competes as a master does, so that a silent
    /// predecessor is given up on meanwhile.
    pub is_taking_over: bool,
    /// The election term, or 0 where there is none.
    pub term: u64,
}

#[derive(Clone, Debug, Default)]
struct Member {
    /// It said that it is master, and has not been lost or passed over since.
    claims: bool,
    /// It lost to the current master and has not stepped down since. It gets no second
    /// challenge, or every pause of the master would split the writes.
    is_overruled: bool,
    is_taking_over: bool,
    announces: bool,
    term: u64,
    round_trip: Duration,
}

#[derive(Clone, Copy, Debug)]
struct Challenge {
    since: Duration,
    deadline: Duration,
}

#[derive(Clone, Debug)]
pub struct MasterSearch {
    members: Vec<Member>,
    master: Option<usize>,
    challenge: Option<Challenge>,
    questions: BTreeSet<usize>,
    next_round: Duration,
    pause: Duration,
}

impl MasterSearch {
    /// `master` is the one known before a reconfiguration. It serves until it is disproved.
    pub fn new(size: usize, master: Option<usize>, now: Duration) -> Self {
        Self {
            members: vec![Member::default(); size],
            master,
            challenge: None,
            questions: BTreeSet::new(),
            next_round: now + FIRST_PAUSE,
            pause: FIRST_PAUSE,
        }
    }

    pub fn master(&self) -> Option<usize> {
        self.master.filter(|&master| !self.members[master].is_taking_over)
    }

    /// Instances that lost to the master and go on saying that they are master.
    pub fn rivals(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&i| self.members[i].claims && self.members[i].is_overruled)
    }

    pub fn take_questions(&mut self) -> BTreeSet<usize> {
        std::mem::take(&mut self.questions)
    }

    pub fn deadline(&self) -> Option<Duration> {
        let round = self.master().is_none().then_some(self.next_round);
        round.into_iter().chain(self.challenge.map(|challenge| challenge.deadline)).min()
    }

    /// Asks everyone now.
    pub fn start_round(&mut self, now: Duration) {
        self.questions.extend(0..self.members.len());
        self.pause = FIRST_PAUSE;
        self.next_round = now + self.pause;
    }

    /// Whether the instance would tell of its promotion unasked, until it is lost.
    pub fn set_announces(&mut self, who: usize, announces: bool) {
        self.members[who].announces = announces;
    }

    pub fn answered(&mut self, who: usize, role: Role, asked_at: Duration, now: Duration) {
        let member = &mut self.members[who];
        let claims = role.is_master || role.is_taking_over;
        (member.claims, member.is_taking_over) = (claims, role.is_taking_over);
        member.is_overruled &= claims;
        member.term = role.term;
        member.round_trip = now.saturating_sub(asked_at);
        if self.master == Some(who) {
            if !claims {
                self.vacate(now);
            } else if self.challenge.is_some_and(|challenge| asked_at >= challenge.since) {
                self.overrule_others();
            }
        }
        self.reconsider(now);
    }

    /// The instance disconnected, or missed `failover_ping_timeout`.
    pub fn lost(&mut self, who: usize, now: Duration) {
        (self.members[who].claims, self.members[who].announces) = (false, false);
        if self.master == Some(who) {
            self.vacate(now);
        }
        self.reconsider(now);
    }

    pub fn tick(&mut self, now: Duration) {
        if self.master().is_none() && now >= self.next_round {
            let is_due = |&i: &usize| !self.members[i].announces || self.pause == LONGEST_PAUSE;
            self.questions.extend((0..self.members.len()).filter(is_due).collect::<Vec<_>>());
            self.pause = (self.pause + self.pause / 4).min(LONGEST_PAUSE);
            self.next_round = now + self.pause;
        }
        if self.challenge.is_some_and(|challenge| now >= challenge.deadline)
            && let Some(challenger) = self.best_claimant(|member| !member.is_overruled)
        {
            self.crown(challenger);
        }
    }

    fn vacate(&mut self, now: Duration) {
        self.master = None;
        self.challenge = None;
        self.start_round(now);
    }

    /// Among those who are not master: the highest term, then the lowest number.
    fn best_claimant(&self, is_eligible: impl Fn(&Member) -> bool) -> Option<usize> {
        let numbers = (0..self.members.len()).rev().filter(|&i| Some(i) != self.master);
        let claimants =
            numbers.filter(|&i| self.members[i].claims && is_eligible(&self.members[i]));
        claimants.max_by_key(|&i| self.members[i].term)
    }

    fn overrule_others(&mut self) {
        self.challenge = None;
        for (i, member) in self.members.iter_mut().enumerate() {
            member.is_overruled |= member.claims && Some(i) != self.master;
        }
    }

    fn crown(&mut self, winner: usize) {
        if let Some(deposed) = self.master.replace(winner) {
            // Its claim is old. If it repeats it, it is a rival.
            self.members[deposed].claims = false;
            self.members[deposed].is_overruled = true;
            self.questions.insert(deposed);
        }
        self.members[winner].is_overruled = false;
        self.overrule_others();
    }

    fn reconsider(&mut self, now: Duration) {
        let Some(best) = self.best_claimant(|_| true) else {
            self.challenge = None;
            return;
        };
        let Some(master) = self.master else { return self.crown(best) };
        let Member { term, round_trip, .. } = self.members[master];
        // A master carried over from the last config has no known term to be compared with.
        if self.members[master].claims && self.members[best].term > term {
            return self.crown(best);
        }
        for member in self.members.iter_mut().filter(|member| member.claims) {
            member.is_overruled |= member.term < term;
        }
        if self.best_claimant(|member| !member.is_overruled).is_none() {
            self.challenge = None;
        } else if self.challenge.is_none() {
            let deadline = now + CONFIRMATION_TIME.max(round_trip * 3);
            self.challenge = Some(Challenge { since: now, deadline });
            self.questions.insert(master);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_master_is_given_up_on_while_its_successor_takes_over() {
        let role = |is_master, is_taking_over| Role { is_master, is_taking_over, term: 0 };
        let (start, later) = (Duration::ZERO, CONFIRMATION_TIME);
        let mut search = MasterSearch::new(2, None, start);
        search.answered(0, role(true, false), start, start);
        search.answered(1, role(false, true), start, start);
        assert_eq!((search.master(), search.deadline()), (Some(0), Some(later)));
        search.tick(later);
        assert_eq!(search.master(), None);
        search.answered(1, role(true, false), later, later);
        assert_eq!(search.master(), Some(1));
    }

    #[test]
    fn with_no_master_an_instance_that_announces_its_promotion_is_seldom_asked() {
        let (mut search, mut asked) = (MasterSearch::new(2, None, Duration::ZERO), [0, 0]);
        search.set_announces(1, true);
        while let Some(now) = search.deadline().filter(|now| now.as_secs() < 3) {
            search.tick(now);
            search.take_questions().into_iter().for_each(|who| asked[who] += 1);
        }
        assert_eq!(asked, [26, 1]);
    }
}
