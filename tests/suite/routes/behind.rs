//! A route that fails is left behind, and catches up from the WAL.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::{configure, ids_in, status_of};
use crate::sinks::hint;
use crate::support::{Pg, Receiver, Reply, Rig, SHOP, assert_mentions, json_lines, row_ids};

fn refusing(id: i64) -> Receiver {
    Receiver::start(move |it| match row_ids(&it.events()).contains(&id) {
        true => Reply::Status(422),
        false => Reply::OK,
    })
}

#[test]
fn a_failing_route_holds_the_slot_alone_and_catches_up_in_order_with_no_repeat_to_the_others() {
    let (source, sound) = (Pg::start(), Receiver::ok());
    let sick = Receiver::start(|_| Reply::Status(503));
    let mut rig = Rig::shop(&source);
    configure(&mut rig, &[("sick", &sick.url(), ""), ("sound", &sound.url(), "")]);
    let mut walstep = rig.start(&["run"]);
    source.buy(1..=20);
    sound.wait_for_accepted(20);
    let first = sound.events()[0]["lsn"].as_str().unwrap().to_owned();
    assert!(!source.confirmed(&first));
    assert!(sick.requests().iter().all(|it| row_ids(&it.events()) == [1]));
    assert_mentions(&walstep.log(), &["route sick: ", "503"]);
    assert_mentions(status_of(&rig, "sick")["last_error"].as_str().unwrap(), &["503"]);
    assert!(status_of(&rig, "sound")["last_error"].is_null());
    rig.run(&["status"]).exits(1).prints(&["sick"]);

    walstep.stop();
    source.buy(21..=30);
    walstep = rig.start(&["run"]);
    sound.wait_for_accepted(30);
    sick.answer(|_| Reply::OK);
    source.buy(31..=40);
    source.wait_for_ack(&source.flushed_lsn());
    assert_eq!(sick.row_ids(), Vec::from_iter(1..=40));
    assert_eq!(sound.row_ids(), Vec::from_iter(1..=40));
    assert!(status_of(&rig, "sick")["last_error"].is_null());
    walstep.stop();
}

#[test]
fn a_route_that_is_left_behind_does_not_keep_the_source_from_shutting_down() {
    let mut source = Pg::start();
    let sound = Receiver::ok();
    let sick = Receiver::start(|_| Reply::Status(503));
    let mut rig = Rig::shop(&source);
    configure(&mut rig, &[("sick", &sick.url(), ""), ("sound", &sound.url(), "")]);
    let mut walstep = rig.start(&["run"]);
    source.buy(1..=1);
    sound.wait_for_accepted(1);
    walstep.wait_for_log("leaving it behind");
    source.stop();
    source.restart();
    sick.answer(|_| Reply::OK);
    source.buy(2..=2);
    source.wait_for_ack(&source.flushed_lsn());
    assert_eq!([sick.row_ids(), sound.row_ids()], [[1, 2], [1, 2]]);
}

#[test]
fn a_route_that_hangs_costs_the_others_one_timeout() {
    let calls_until_the_file_has_all = |hanging: Receiver, timeout: &str| {
        let source = Pg::start();
        let mut rig = Rig::shop(&source);
        let (url, timeout) = (hanging.url(), format!("sink-timeout = '{timeout}'"));
        configure(&mut rig, &[("hanging", &url, &timeout), ("audit", "file:audit", "batch = 1")]);
        source.buy(1..=200);
        let mut walstep = rig.start(&["run"]);
        walstep.wait_for("the file has all", |_| ids_in(&rig, "audit").len() == 200);
        hanging.wait_for_requests(2);
        assert!(hanging.requests().iter().all(|it| row_ids(&it.events()) == [1]));
        hanging.count()
    };
    assert!(calls_until_the_file_has_all(Receiver::start(|_| Reply::Hang), "1s") < 20);

    // The receiver ends the first hang, as a timeout would. The second hang outlasts the test, so
    // the file gets its rows only if it does not wait for that call.
    let ends_one_hang = Receiver::start(|request| {
        if request.number > 0 {
            return Reply::Hang;
        }
        std::thread::sleep(Duration::from_secs(1));
        Reply::Drop
    });
    assert_eq!(calls_until_the_file_has_all(ends_one_hang, "10m"), 2);
}

#[test]
fn a_route_that_hangs_now_and_then_is_left_behind_and_still_gets_everything() {
    let (source, sound, flaky) = (Pg::start(), Receiver::ok(), Receiver::ok());
    // The first hang ends by its timeout. The second lasts until the test ends it.
    let calls = AtomicUsize::new(0);
    flaky.answer(move |_| match calls.fetch_add(1, Ordering::SeqCst) {
        2 | 6 => Reply::Hang,
        _ => Reply::OK,
    });
    let mut rig = Rig::shop(&source);
    configure(&mut rig, &[("flaky", &flaky.url(), ""), ("sound", &sound.url(), "")]);
    source.buy(1..=10);
    let walstep = rig.start(&["run"]);
    sound.wait_for_accepted(10);
    assert_eq!(walstep.log().matches("timed out").count(), 1, "the second hang was waited out");
    flaky.hang_up();
    source.wait_for_ack(&source.flushed_lsn());
    assert_eq!([flaky.row_ids(), sound.row_ids()], [(); 2].map(|()| Vec::from_iter(1..=10)));
}

#[test]
fn an_unread_stdout_is_left_behind_and_the_routes_that_share_it_write_whole_lines() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    configure(&mut rig, &[("a", "stdout", ""), ("b", "stdout", ""), ("audit", "file:audit", "")]);
    source.buy_many(1..=1, 2000); // More than a pipe holds.
    let mut walstep = rig.start_with(&["run"], |it| _ = it.stdout(Stdio::piped()));
    walstep.wait_for_log("leaving it behind");
    source.buy(2001..=2001);
    walstep.wait_for("the file has all", |_| rig.read("audit").lines().count() == 2001);

    let lines = BufReader::new(walstep.take_pipe()).lines().take(4002).map(Result::unwrap);
    let mut ids = row_ids(&json_lines(&Vec::from_iter(lines).join("\n")));
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter((1..=2001).flat_map(|id| [id, id])));
}

#[test]
fn many_failing_routes_cost_a_sound_one_no_more_than_one_does() {
    for reply in [Reply::Status(503), Reply::Hang] {
        let (source, sound) = (Pg::start(), Receiver::ok());
        let sick = Receiver::start(move |_| reply.clone());
        let mut rig = Rig::shop(&source);
        let sound_url = sound.url();
        let names = (0..60).map(|at| (format!("sick{at}"), format!("{}/{at}", sick.url())));
        let names: Vec<_> = names.collect();
        let routes = names.iter().map(|(name, url)| (&**name, &**url, "sink-timeout = '1s'"));
        configure(&mut rig, &Vec::from_iter(routes.chain([("sound", &*sound_url, "")])));
        source.buy(1..=2);
        let _walstep = rig.start(&["run"]);
        sound.wait_for_accepted(2);
        // Had the routes failed one after the other, the first would be at its eighth attempt.
        let served_at = sound.requests()[1].at;
        let calls = sick.requests();
        let attempts = calls.iter().filter(|call| call.path == "/0" && call.at < served_at).count();
        assert!((1..7).contains(&attempts), "{attempts} attempts");
    }
}

#[test]
fn a_rejection_stops_one_route_and_each_way_on_is_that_routes_alone() {
    let (source, picky, fussy) = (Pg::start(), refusing(2), refusing(3));
    let mut rig = Rig::shop(&source);
    let (picky_url, fussy_url) = (picky.url(), fussy.url());
    let mut routes =
        [("picky", &*picky_url, ""), ("fussy", &*fussy_url, ""), ("audit", "file:audit", "")];
    configure(&mut rig, &routes);
    source.buy(1..=4);
    let stopped = rig.run(&["run", "--once"]).exits(1).says(&["--skip picky:", "--skip fussy:"]);
    assert_eq!((picky.row_ids(), fussy.row_ids()), (vec![1], vec![1, 2]));
    assert_eq!(ids_in(&rig, "audit"), [1, 2, 3, 4]);

    let mut walstep = rig.start(&["run"]);
    source.buy(5..=5);
    walstep.wait_for("the sound route goes on", |_| ids_in(&rig, "audit").len() == 5);
    walstep.wait_for_log("walstep reload");
    walstep.stop();

    let printed = stopped.stderr.split("--skip picky:").nth(1).unwrap();
    let lsn = printed.split_whitespace().next().unwrap();
    rig.run(&["run", "--once", "--skip", lsn]).exits(2).says(&["NAME:LSN"]);
    routes[1].2 = "dead-letter = 'dead'";
    configure(&mut rig, &routes);
    rig.ok(&["run", "--once", "--skip", &format!("picky:{lsn}")]);
    assert_eq!((picky.row_ids(), fussy.row_ids()), (vec![1, 3, 4, 5], vec![1, 2, 4, 5]));
    assert_eq!(ids_in(&rig, "audit"), [1, 2, 3, 4, 5]);
    assert_eq!(rig.json_lines("dead")[0]["route"], "fussy");
    assert_eq!(status_of(&rig, "fussy")["dead_lettered"], 1);
    assert_eq!(status_of(&rig, "picky")["dead_lettered"], 0);
}

#[test]
fn a_run_ends_when_every_route_needs_a_person_and_once_ends_on_an_outage_with_75() {
    let (source, first, second) = (Pg::start(), refusing(1), refusing(2));
    let mut rig = Rig::shop(&source);
    configure(&mut rig, &[("first", &first.url(), ""), ("second", &second.url(), "")]);
    source.buy(1..=2);
    rig.run(&["run"]).exits(1).says(&["route first", "route second"]);

    first.answer(|_| Reply::Status(503));
    second.answer(|_| Reply::OK);
    rig.run(&["run", "--once", "--retry-for", "1s"]).exits(75).says(&["route first", "503"]);
    assert_eq!((first.row_ids(), second.row_ids()), (vec![], vec![1, 2]));
}

#[test]
fn a_copy_that_is_down_from_the_start_is_loaded_later_and_verified_by_name() {
    let (source, mut target) = (Pg::start(), Pg::start());
    let mut rig = Rig::shop(&source);
    configure(&mut rig, &[("reports", target.url(), ""), ("audit", "file:audit", "")]);
    target.stop();
    let mut walstep = rig.start(&["run"]);
    source.buy(1..=3);
    walstep.wait_for("the file goes on", |_| ids_in(&rig, "audit").len() == 3);
    target.restart();
    source.buy(4..=6);
    target.wait_until("SELECT count(*) = 6 FROM purchases");
    walstep.stop();

    source.buy(7..=7);
    rig.ok(&["verify"]).prints(&["1 table equal (7 rows)"]);
    rig.ok(&["verify", "--route", "reports"]);
    rig.ok(&["run", "--once"]);
    assert_eq!(ids_in(&rig, "audit"), Vec::from_iter(1..=7));
    assert_eq!(target.digest("purchases"), source.digest("purchases"));

    let spare = target.server.url("spare");
    let routes =
        [("reports", target.url(), ""), ("audit", "file:audit", ""), ("spare", &spare, "")];
    configure(&mut rig, &routes);
    rig.run(&["verify"]).exits(2).says(&["--route", "reports, audit, spare"]);
}

#[test]
fn a_snapshot_goes_to_one_route_and_costs_the_others_nothing() {
    let source = Pg::start();
    source.sql(SHOP);
    source.buy(1..=1);
    let mut rig = Rig::follow(&source, "", &["purchases"]);
    configure(&mut rig, &[("one", "file:one", ""), ("other", "file:other", "")]);
    rig.ok(&["run", "--once"]);
    source.buy(2..=2);
    rig.run(&["snapshot"]).exits(2).says(&["--route"]);
    rig.ok(&["snapshot", "--route", "one"]);
    assert_eq!((ids_in(&rig, "one"), ids_in(&rig, "other")), (vec![2, 1, 2], vec![]));
    source.buy(3..=3);
    rig.ok(&["run", "--once"]);
    assert_eq!((ids_in(&rig, "one"), ids_in(&rig, "other")), (vec![2, 1, 2, 3], vec![2, 3]));
}

#[test]
fn a_gap_of_the_slot_stops_every_route_until_it_is_accepted() {
    let (source, hook) = (Pg::start(), Receiver::ok());
    let mut rig = Rig::shop(&source);
    configure(&mut rig, &[("hook", &hook.url(), ""), ("audit", "file:audit", "")]);
    source.buy(1..=1);
    rig.ok(&["run", "--once"]);
    source.buy(2..=2);
    source.sql("SELECT pg_replication_slot_advance('walstep', pg_current_wal_flush_lsn())");
    source.buy(3..=3);
    rig.ok(&["tail", "--once"]).says(&["report a gap"]);
    let lsn = hint(&rig.run(&["run", "--once"]).exits(1).says(&["lost"]), "--accept-gap");
    rig.run(&["run", "--once", "--accept-gap", &format!("hook:{lsn}")]).exits(1).says(&["audit"]);
    assert_eq!((hook.row_ids(), ids_in(&rig, "audit")), (vec![1, 3], vec![1]));
    rig.ok(&["run", "--once", "--accept-gap", &lsn]);
    assert_eq!((hook.row_ids(), ids_in(&rig, "audit")), (vec![1, 3], vec![1, 3]));
}

#[test]
fn a_route_that_is_left_behind_ends_its_call_at_a_stop() {
    let source = Pg::start();
    let mut rig = Rig::shop(&source);
    let slow = "exec:test -e mended || exit 1; touch begun; sleep 1; cat >>seen";
    configure(&mut rig, &[("slow", slow, ""), ("audit", "file:audit", "")]);
    let mut walstep = rig.start(&["run"]);
    source.buy(1..=1);
    walstep.wait_for("the file goes on", |_| ids_in(&rig, "audit") == [1]);
    rig.write("mended", "");
    walstep.wait_for("the handler is called", |_| rig.path("begun").exists());
    walstep.stop();
    rig.ok(&["run", "--once"]);
    assert_eq!(ids_in(&rig, "seen"), [1]);
}
