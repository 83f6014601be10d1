//! The queue of requests, against the bytes that leave it. A write is retried on its word that
//! the request has not left, so that word must be exact.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use vshard::iproto::pipeline::{Overload, Pipeline, Slot};
use vshard::iproto::request::Request;
use vshard::iproto::scan;
use vshard::limits;

use crate::seeded::cases;

#[derive(Clone, Debug)]
enum Action {
    Enqueue { size: usize },
    Write { most: usize },
    Withdraw(Index),
    Release(Index),
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => (0..100usize).prop_map(|size| Action::Enqueue { size }),
        3 => (1..150usize).prop_map(|most| Action::Write { most }),
        2 => any::<Index>().prop_map(Action::Withdraw),
        1 => any::<Index>().prop_map(Action::Release),
    ]
}

fn encoded(request: Request, sync: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    request.write(sync, &mut bytes);
    bytes
}

/// The ids of the whole requests at the start of `wire`.
fn ids(mut wire: &[u8]) -> Vec<u64> {
    let next = || {
        let size = scan::unsigned(&mut wire)? as usize;
        let header = rmpv::decode::read_value(&mut wire.split_off(..size)?).unwrap();
        header.as_map()?[1].1.as_u64()
    };
    std::iter::from_fn(next).collect()
}

proptest! {
    #![proptest_config(cases(2000))]

    #[test]
    fn requests_leave_whole_and_in_order_unless_withdrawn_in_time(actions in vec(action(), 0..60)) {
        let (mut pipeline, mut wire) = (Pipeline::default(), Vec::new());
        // The function names of the requests that must leave, and of those that hold a slot.
        let (mut due, mut held) = (Vec::<Vec<u8>>::new(), Vec::<(Slot, Vec<u8>)>::new());
        fn call(function: &[u8]) -> Request<'_> {
            Request::Call { function, args: b"\x90" }
        }
        let place = |due: &[Vec<u8>], name: &[u8]| {
            let number = due.iter().position(|other| other == name).unwrap();
            let size = |name: &Vec<u8>| encoded(call(name), 0).len();
            let start: usize = due[..number].iter().map(size).sum();
            (number, start..start + size(&due[number]))
        };
        let flush = Action::Write { most: usize::MAX };
        for (serial, action) in (0u8..).zip(actions.into_iter().chain([flush])) {
            match action {
                Action::Enqueue { size } => {
                    due.push(vec![serial; size + 1]);
                    let name = due.last().unwrap();
                    held.push((pipeline.enqueue(call(name)).unwrap(), name.clone()));
                }
                Action::Write { most } => {
                    let length = pipeline.unwritten().len().min(most);
                    wire.extend_from_slice(&pipeline.unwritten()[..length]);
                    pipeline.wrote(length);
                }
                _ if held.is_empty() => {}
                Action::Release(which) => pipeline.release(held.remove(which.index(held.len())).0),
                Action::Withdraw(which) => {
                    let (slot, name) = held.remove(which.index(held.len()));
                    pipeline.withdraw(slot);
                    let (number, bytes) = place(&due, &name);
                    if bytes.start >= wire.len() {
                        due.remove(number);
                    }
                }
            }
            prop_assert_eq!(pipeline.in_flight(), held.len());
            for (slot, name) in &held {
                prop_assert_eq!(pipeline.has_left(*slot), place(&due, name).1.end <= wire.len());
            }
        }
        let ids = ids(&wire);
        prop_assert_eq!(ids.len(), due.len());
        let whole = due.iter().zip(&ids).flat_map(|(name, id)| encoded(call(name), *id));
        prop_assert_eq!(&wire, &whole.collect::<Vec<_>>());
        for (name, id) in due.iter().zip(ids) {
            let holder = held.iter().find(|(_, other)| other == name).map(|(slot, _)| *slot);
            prop_assert_eq!(pipeline.find(id), holder);
        }
    }
}

#[test]
fn a_request_beyond_those_allowed_in_flight_is_refused_until_one_ends() {
    let mut pipeline = Pipeline::default();
    for _ in 0..limits::REQUESTS_IN_FLIGHT {
        pipeline.enqueue(Request::Ping).unwrap();
    }
    assert_eq!(pipeline.enqueue(Request::Ping), Err(Overload::TooMany));
    pipeline.release(7);
    assert_eq!(pipeline.enqueue(Request::Ping), Ok(7));
}

#[test]
fn a_request_over_the_size_limit_is_refused_and_leaves_nothing_queued() {
    // Zeroed pages take no memory until they are touched.
    let args = vec![0; limits::MESSAGE_BYTES + 1];
    let mut pipeline = Pipeline::default();
    let refusal = pipeline.enqueue(Request::Call { function: b"f", args: &args });
    assert_eq!(refusal, Err(Overload::TooLarge));
    assert_eq!((pipeline.in_flight(), pipeline.unwritten().len()), (0, 0));
}
