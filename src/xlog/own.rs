//! Tells this module's own writes from the application's. The log does not say who wrote a
//! transaction, so each of ours is announced before its commit, and is known again by its bytes.

use std::collections::BTreeMap;

use super::{Request, Statement};

struct Announced {
    space: u32,
    is_delete: bool,
    /// It may have statements besides its own, as from triggers.
    has_side_effects: bool,
    /// The rows that it puts or the keys that it deletes, one after another.
    bytes: Vec<u8>,
    /// Once it has ended: if it was logged at all, it was by this position.
    end: Option<u64>,
}

impl Announced {
    /// The statements that are not its own, if all its own are among them, in order.
    fn others<'a>(&self, statements: &[Statement<'a>]) -> Option<Vec<Statement<'a>>> {
        let (mut rest, mut others) = (&self.bytes[..], Vec::new());
        for statement in statements {
            let bytes = match (statement.request, self.is_delete) {
                (Request::Put { row }, false) => Some(row),
                (Request::Delete { index: 0, key }, true) => Some(key),
                _ => None,
            };
            let bytes = bytes.filter(|_| statement.space == self.space);
            match bytes.and_then(|bytes| rest.strip_prefix(bytes)) {
                Some(later) => rest = later,
                None => others.push(*statement),
            }
        }
        rest.is_empty().then_some(others)
    }
}

#[derive(Default)]
pub struct OwnWrites {
    announced: BTreeMap<u64, Announced>,
}

impl OwnWrites {
    /// `ticket` is a number that the caller never uses again, and `bytes` is not empty.
    pub fn announce(
        &mut self,
        ticket: u64,
        space: u32,
        is_delete: bool,
        has_triggers: bool,
        bytes: Vec<u8>,
    ) {
        let has_side_effects = has_triggers || !is_delete;
        self.announced
            .insert(ticket, Announced { space, is_delete, has_side_effects, bytes, end: None });
    }

    /// The transaction has been committed or rolled back, and the log is at `position`.
    pub fn end(&mut self, ticket: u64, position: u64) {
        self.announced.entry(ticket).and_modify(|announced| announced.end = Some(position));
    }

    /// If the transaction is ours, the statements that were not announced, and whether triggers
    /// made those. If none could have, it is the application's and only looks like ours.
    pub fn recognise<'a>(
        &mut self,
        statements: &[Statement<'a>],
    ) -> Option<(Vec<Statement<'a>>, bool)> {
        let mut announced = self.announced.iter();
        let (ticket, others) = announced.find_map(|(t, a)| Some((*t, a.others(statements)?)))?;
        Some((others, self.announced.remove(&ticket)?.has_side_effects))
    }

    /// Forgets those that the log would have had by now, lest one hide an application's write.
    pub fn pass(&mut self, position: u64) {
        self.announced.retain(|_, announced| announced.end.is_none_or(|end| end > position));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delete(key: &[u8]) -> Statement<'_> {
        Statement { space: 512, request: Request::Delete { index: 0, key } }
    }

    #[test]
    fn a_transaction_is_ours_once_and_only_with_all_its_statements() {
        let (mut own, keys) = (OwnWrites::default(), [[0x91, 1], [0x91, 2], [0x91, 3]]);
        let statements = [delete(&keys[0]), delete(&keys[1]), delete(&keys[2])];
        own.announce(1, 512, true, true, [keys[0], keys[2]].concat());
        assert_eq!(own.recognise(&statements[..2]), None);
        assert_eq!(own.recognise(&statements), Some((vec![statements[1]], true)));
        assert_eq!(own.recognise(&statements), None);
    }

    #[test]
    fn one_that_was_never_logged_hides_no_later_write() {
        let mut own = OwnWrites::default();
        own.announce(1, 512, true, true, vec![0x91, 1]);
        own.end(1, 10);
        own.pass(10);
        assert_eq!(own.recognise(&[delete(&[0x91, 1])]), None);
    }
}
