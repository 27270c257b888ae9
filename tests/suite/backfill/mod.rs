//! A backfill delivers the rows that exist, in parts beside the stream.

mod life;
mod random;
mod standby;

use std::sync::Mutex;
use std::sync::mpsc::{SyncSender, sync_channel};

use serde_json::Value;

use crate::support::{Receiver, Reply};

/// The receiver answers nothing until the sender is dropped.
fn held_receiver() -> (Receiver, SyncSender<()>) {
    let (release, released) = sync_channel::<()>(1);
    let released = Mutex::new(released);
    let index = Receiver::start(move |_| {
        let _ = released.lock().unwrap().recv();
        Reply::OK
    });
    (index, release)
}

/// The ids of the rows that were read, in their order.
fn read_ids(events: &[Value]) -> Vec<i64> {
    let reads = events.iter().filter(|event| event["op"] == "read");
    reads.map(|event| event["after"]["id"].as_i64().unwrap()).collect()
}

#[track_caller]
fn assert_ids_rise(events: &[Value]) {
    let ids = Vec::from_iter(events.iter().map(|event| event["id"].as_str().unwrap()));
    assert_eq!(ids.windows(2).find(|pair| pair[0] >= pair[1]), None);
}
