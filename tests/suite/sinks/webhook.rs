//! The webhook's requests: their bodies, ids and signatures, and what each kind of answer means.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use standardwebhooks::Webhook;
use ureq::http::{HeaderMap, HeaderName};

use crate::support::{self, Pg, Receiver, Reply, Request, Rig, row_ids};

const SECRET: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

/// A shop whose sink is `receiver`.
pub fn shop_with(source: &Pg, receiver: &Receiver) -> Rig {
    Rig::shop(source).with_env("WALSTEP_SINK", receiver.url() + "/hooks/private-path")
}

fn ids_by_request(requests: &[Request]) -> Vec<Vec<i64>> {
    requests.iter().map(|request| row_ids(&request.events())).collect()
}

#[test]
fn each_transaction_is_one_signed_request_with_the_events_that_stdout_prints() {
    let (source, receiver) = (Pg::start(), Receiver::replies([Reply::Status(503)]));
    let rig = shop_with(&source, &receiver);
    source.buy_many(1..=2, 2);
    source.sql("INSERT INTO purchases (id, buyer) VALUES (5, E'Zoë \"\\n🛒')");
    source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'spare')");
    let headers = ["--header", "X-Shop: north: 1", "--header", "Authorization: Bearer hush"];
    rig.ok(&[&["run", "--once", "--secret", SECRET], &headers[..]].concat()).hides(&[
        "private-path",
        "hush",
        &SECRET[6..],
    ]);

    assert_eq!(ids_by_request(&receiver.accepted()), [vec![1, 2], vec![3, 4], vec![5]]);
    for request in receiver.requests() {
        assert_eq!((&*request.method, &*request.path), ("POST", "/hooks/private-path"));
        assert_eq!(
            ["content-type", "x-shop", "authorization"].map(|name| request.header(name)),
            ["application/json", "north: 1", "Bearer hush"].map(Some)
        );
        let parse = |(name, value): (&String, &String)| {
            (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())
        };
        let headers: HeaderMap = request.headers.iter().map(parse).collect();
        Webhook::new(SECRET).unwrap().verify(&request.body, &headers).unwrap();
        assert!(Webhook::new("whsec_AAAA").unwrap().verify(&request.body, &headers).is_err());
    }

    let mut both = [receiver.events(), rig.drain(&["--slot", "spare", "--publication", "walstep"])];
    both.iter_mut().flatten().for_each(|event| _ = event["id"].take());
    assert_eq!(both[0], both[1]);
}

#[test]
fn the_same_events_have_the_same_webhook_id_across_restarts_and_others_do_not() {
    let (source, receiver) = (Pg::start(), Receiver::start(|_| Reply::Status(503)));
    let rig = shop_with(&source, &receiver);
    source.buy_many(1..=2, 3);
    let fail = |more: &[&str]| {
        rig.run(&[&["run", "--once", "--retry-for", "1ms"], more].concat()).exits(75);
        receiver.requests().pop().unwrap()
    };
    let (whole, part) = (fail(&[]), fail(&["--max-body", "400"]));
    receiver.answer(|_| Reply::OK);
    rig.ok(&["run", "--once"]);

    let [again, next] = &receiver.accepted()[..] else { panic!("two requests") };
    let id = |request: &Request| request.headers["webhook-id"].clone();
    assert_eq!((id(again), again.text()), (id(&whole), whole.text()));
    assert!(id(&part) != id(&whole) && id(next) != id(&whole));
    assert!(!id(&whole).contains('.'), "a dot would make the signed text ambiguous");
    assert_eq!(whole.header("webhook-signature"), None);
}

#[test]
fn a_transaction_over_max_body_goes_in_full_requests_and_a_larger_event_alone() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let rig = shop_with(&source, &receiver);
    source.sql(
        "INSERT INTO purchases (id, buyer)
         SELECT id, repeat('x', CASE id WHEN 700 THEN 200000 ELSE id % 90 END)
         FROM generate_series(1, 1500) id",
    );
    rig.ok(&["run", "--once"]);

    assert_eq!(receiver.row_ids(), Vec::from_iter(1..=1500));
    let events = receiver.events();
    assert_eq!(events.iter().position(|event| event["last"] == true), Some(1499));
    for request in receiver.requests() {
        let (ids, size) = (row_ids(&request.events()), request.body.len());
        let may_be_short = matches!(ids.last(), Some(699 | 1500));
        assert!(ids == [700] || size <= 96 << 10 && (may_be_short || size > 95 << 10), "{size}");
    }
}

#[test]
fn a_retry_and_a_restart_go_on_from_the_part_that_failed() {
    let source = Pg::start();
    let receiver = Receiver::start(|request| match request.number {
        1 => Reply::Status(500),
        3 => Reply::Status(403),
        _ => Reply::OK,
    });
    let rig = shop_with(&source, &receiver);
    source.buy_many(1..=1, 4);
    rig.run(&["run", "--once", "--max-body", "400"]).exits(1);
    rig.ok(&["run", "--once"]);
    assert_eq!(ids_by_request(&receiver.accepted()), [vec![1], vec![2], vec![3, 4]]);
}

#[test]
fn a_batch_holds_whole_transactions_that_are_waiting_and_never_waits_for_more() {
    let source = Pg::start();
    let receiver = Receiver::start(|_| {
        std::thread::sleep(Duration::from_millis(20));
        Reply::OK
    });
    let rig = shop_with(&source, &receiver);
    source.buy_many(1..=300, 2);
    let mut running = rig.start(&["run", "--batch", "20", "--max-body", "8KiB"]);
    running.wait_for("the backlog", |_| receiver.events().len() >= 600);
    source.buy_many(301..=301, 2);
    running.wait_for("a lone transaction", |_| receiver.events().len() >= 602);

    assert_eq!(receiver.row_ids(), Vec::from_iter(1..=602));
    for request in receiver.requests() {
        let events = request.events();
        assert!(events.len() <= 40 && request.body.len() <= 8 << 10);
        assert!(events[0]["seq"] == 1 && events.last().unwrap()["last"] == true, "a cut batch");
    }
    assert!(receiver.count() < 200 && receiver.most_at_once() == 1, "{}", receiver.count());
}

#[test]
fn a_transaction_with_no_event_left_is_no_request() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let rig = shop_with(&source, &receiver);
    source.buy(1..=3);
    source.sql("CREATE TABLE unpublished AS SELECT 1");
    rig.ok(&["run", "--once", "--when", "after.id == 2"]);
    assert_eq!(ids_by_request(&receiver.requests()), [[2]]);
}

#[test]
fn any_2xx_is_a_delivery_and_a_passing_failure_is_logged_and_retried() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let rig = shop_with(&source, &receiver);
    let statuses = [408, 425, 429, 500, 502, 503].map(|it| (Reply::Status(it), it.to_string()));
    let broken =
        [Reply::Drop, Reply::Raw(b"HTTP/1.1 20".into()), Reply::Raw(b"SSH-2.0\r\n".into())];
    let failures = statuses.into_iter().chain(broken.map(|it| (it, "WARN".into())));
    for (id, (failure, cause)) in (1..).zip(failures) {
        let (first, success) = (receiver.count(), Reply::Status([200, 202, 204][id as usize % 3]));
        receiver.answer(move |it| if it.number == first { &failure } else { &success }.clone());
        source.buy(id..=id);
        rig.ok(&["run", "--once", "--dead-letter", "dead"]).says(&["WARN", &cause]);
    }
    assert_eq!((receiver.row_ids(), rig.read("dead")), (Vec::from_iter(1..=9), String::new()));
}

#[test]
fn a_receiver_that_is_not_listening_is_retried_for_as_long_as_asked() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=1);
    let sink = format!("http://127.0.0.1:{}/private-path", support::free_port().unwrap());
    let run = ["run", "--once", "--sink", &sink, "--retry-for", "300ms"];
    rig.run(&run).exits(75).says(&["WARN", "refused", "WAL"]).hides(&["private-path"]);
    assert_eq!(row_ids(&rig.drain(&[])), [1]);
}

#[test]
fn a_redirect_or_another_4xx_needs_a_person_and_is_never_dead_lettered() {
    let (source, receiver, elsewhere) = (Pg::start(), Receiver::ok(), Receiver::ok());
    let rig = shop_with(&source, &receiver);
    source.buy(1..=1);
    let statuses = [301, 302, 303, 307, 308, 401, 403, 404, 405, 409, 410];
    for status in statuses {
        // Frameworks tend to echo the path.
        let location = format!("Location: {}/hooks/private-path", elsewhere.url());
        let body = "Cannot POST /hooks/private-path";
        receiver.answer(move |_| Reply::Full(status, vec![location.clone()], body.into()));
        let done = rig.run(&["run", "--once", "--dead-letter", "dead"]).exits(1);
        done.says(&[&status.to_string(), "WAL"]).hides(&["private-path", "--skip"]);
    }
    assert_eq!((receiver.count(), elsewhere.count()), (statuses.len(), 0));
    assert_eq!((row_ids(&rig.drain(&[])), rig.read("dead")), (vec![1], String::new()));
}

#[test]
fn retry_after_is_honoured_in_seconds_and_as_a_date() {
    let source = Pg::start();
    let receiver = Receiver::start(|request| match request.number {
        0 => Reply::with_header(429, "Retry-After: 1"),
        1 => {
            let soon = jiff::Timestamp::now() + Duration::from_secs(2);
            Reply::with_header(503, &soon.strftime("Retry-After: %a, %d %b %Y %T GMT").to_string())
        }
        _ => Reply::OK,
    });
    let rig = shop_with(&source, &receiver);
    source.buy(1..=1);
    rig.ok(&["run", "--once"]);
    let requests = receiver.requests();
    let pauses: Vec<_> = requests.windows(2).map(|pair| pair[1].at - pair[0].at).collect();
    assert!(pauses.len() == 2 && pauses.iter().all(|it| it.as_millis() >= 950), "{pauses:?}");
}

#[test]
fn an_absurd_retry_after_outlasts_neither_retry_for_nor_a_signal() {
    let source = Pg::start();
    let receiver =
        Receiver::start(|_| Reply::with_header(429, "Retry-After: 18446744073709551615"));
    let rig = shop_with(&source, &receiver);
    source.buy(1..=1);
    rig.run(&["run", "--once", "--retry-for", "300ms"]).exits(75);
    let mut running = rig.start(&["run"]);
    running.wait_for_log("429");
    running.stop();
}

#[test]
fn an_endless_answer_is_bounded_in_time_and_memory() {
    let source = Pg::start();
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let receiver = Receiver::start(move |request| match request.number {
        0 => Reply::Endless(500),
        1 => Reply::Endless(200),
        2 => Reply::DripBody(503),
        3 => Reply::DripBody(200),
        4 => Reply::with_header(200, &format!("x-vast: {}", "a".repeat(40 << 20))),
        _ => released.lock().unwrap().recv().map_or(Reply::OK, |()| Reply::OK),
    });
    let rig = shop_with(&source, &receiver);
    source.buy(1..=3);
    let mut running = rig.start(&["run", "--timeout", "700ms"]);
    running.wait_for("the sixth request", |_| receiver.count() > 5);
    assert!(running.peak_data_megabytes() < 12.0, "{} MB", running.peak_data_megabytes());
    drop(release);
    source.wait_for_ack(&source.flushed_lsn());
    assert_eq!(support::first_sightings(&receiver.row_ids()), [1, 2, 3]);
    assert!(running.stop().stderr.len() < 8000, "an answer floods the log");
}

#[test]
fn a_secret_or_a_header_that_cannot_work_is_refused_without_being_shown() {
    let (source, receiver) = (Pg::start(), Receiver::ok());
    let rig = shop_with(&source, &receiver);
    source.buy(1..=1);
    let cases = [
        ["--secret", "whsec_hush!"],
        ["--secret", "hush"],
        ["--header", "Bearer hush"],
        ["--header", "X-A: hush\r\nX-B: 1"],
    ];
    for [flag, value] in cases {
        rig.run(&["run", "--once", flag, value]).exits(2).says(&[flag]).hides(&["hush"]);
    }
    assert_eq!(receiver.count(), 0);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_distant_webhook_that_falls_behind_is_told_of_batch_which_mends_it() {
    let source = Pg::start();
    // A route's pace is judged every 5 s. Even 30 calls of 100 transactions take longer than that.
    let receiver = Receiver::start(|_| {
        std::thread::sleep(Duration::from_millis(200));
        Reply::OK
    });
    let rig = shop_with(&source, &receiver);
    source.buy_many(1..=3000, 2);
    let hint = ["falling behind", "ms for each call", "--batch 100"];
    let mut running = rig.start(&["run"]);
    running.wait_for_log("falling behind");
    running.stop().says(&hint);
    rig.ok(&["doctor"]).prints(&hint);

    let lone_calls = receiver.count();
    rig.ok(&["run", "--once", "--batch", "100"]).hides(&hint);
    assert_eq!(receiver.row_ids(), Vec::from_iter(1..=6000));
    let shared_calls = ids_by_request(&receiver.requests()[lone_calls..]);
    let transactions: Vec<_> = shared_calls.iter().map(|ids| ids.len() / 2).collect();
    assert_eq!(transactions.iter().max(), Some(&100), "{transactions:?}");
    assert!(!rig.ok(&["doctor"]).stdout.contains("falling behind"));
}
