//! The file holds each event exactly once: across `kill -9`, a full disk and rotation.

use std::fs;
use std::os::unix::process::CommandExt;

use crate::support::{Done, Pg, Rig, Rng, Running, freeze, json_lines, row_ids};

fn shop(source: &Pg) -> Rig {
    Rig::shop(source).with_env("WALSTEP_SINK", "file:events")
}

fn size(rig: &Rig) -> u64 {
    rig.path("events").metadata().map_or(0, |it| it.len())
}

/// The purchases in these files, which must hold whole transactions only.
#[track_caller]
fn ids(rig: &Rig, files: &[&str]) -> Vec<i64> {
    let of_file = |name: &&str| {
        let events = json_lines(&rig.read(name));
        assert!(events.first().is_none_or(|it| it["seq"] == 1), "{name} starts in a transaction");
        assert!(events.last().is_none_or(|it| it["last"] == true), "{name} ends in a transaction");
        row_ids(&events)
    };
    files.iter().flat_map(of_file).collect()
}

#[track_caller]
fn assert_counts_to(ids: &[i64], last: i64) {
    let wrong = ids.iter().zip(1..).find(|(id, place)| *id != place);
    assert_eq!((wrong, ids.len() as i64), (None, last));
}

/// Starts walstep where no file can grow past `limit` bytes, which is how a full disk feels.
fn start_with_room(rig: &Rig, limit: u64, args: &[&str]) -> Running {
    let limit = libc::rlimit { rlim_cur: limit, rlim_max: limit };
    // SAFETY: setrlimit is async-signal-safe, and reads a value that the closure owns.
    let restrict = move || match unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    // SAFETY: the closure neither allocates nor takes a lock.
    rig.start_with(args, |command| _ = unsafe { command.pre_exec(restrict) })
}

/// Leaves what `kill -9` in mid-write does: purchases 1 to 6 in transactions of three, then
/// `keep` of the third's text, and a state folder and a slot that know of the first alone.
fn torn(source: &Pg, keep: impl Fn(&str) -> usize) -> Rig {
    let rig = shop(source);
    source.buy_many(1..=1, 3);
    rig.ok(&["run", "--once"]);
    let state = ["position", "file"].map(|name| (name, fs::read(rig.state(name)).unwrap()));
    source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'earlier')");
    source.buy_many(2..=2, 3);
    rig.ok(&["run", "--once"]);
    let whole = size(&rig) as usize;
    source.buy_many(3..=3, 3);
    rig.ok(&["run", "--once"]);

    source.wait_for_slot("NOT active");
    source.each(&[
        "SELECT pg_drop_replication_slot('walstep')",
        "SELECT pg_copy_logical_replication_slot('earlier', 'walstep')",
        "SELECT pg_drop_replication_slot('earlier')",
    ]);
    for (name, bytes) in state {
        fs::write(rig.state(name), bytes).unwrap();
    }
    let text = rig.read("events");
    rig.write("events", &text[..whole + keep(&text[whole..])]);
    rig
}

fn rotate(rig: &Rig, to: &str) {
    fs::rename(rig.path("events"), rig.path(to)).unwrap();
}

fn catch_up(rig: &Rig) -> Done {
    rig.ok(&["run", "--once"])
}

#[ignore = "runs in make test-long"]
#[test]
fn kills_at_random_leave_each_event_in_the_file_once() {
    let (source, mut rng) = (Pg::start(), Rng::from_env(3));
    let rig = shop(&source);
    for turn in 0..8 {
        // One transaction that spills, among many that share a batch.
        source.buy_many(turn * 20 + 1..=turn * 20 + 10, 500);
        source.buy_many(turn * 2 + 2..=turn * 2 + 2, 5000);
        let goal = size(&rig) + rng.range(1..=2_000_000) as u64;
        let mut running = rig.start(&["run", "--batch", rng.pick::<&str>(&["1", "1000"])]);
        running.wait_for("the file grows", |_| size(&rig) > goal);
        running.kill();
    }
    catch_up(&rig);
    assert_counts_to(&ids(&rig, &["events"]), 80_000);
}

#[ignore = "runs in make test-long"]
#[test]
fn a_tail_torn_anywhere_is_cut_and_written_again() {
    let source = Pg::start();
    let cuts: [fn(&str) -> usize; 6] = [
        |_| 0,
        |_| 3,
        |_| 30,
        |text| text.find('\n').unwrap() + 1,
        |text| text.len() - 1,
        |text| text.len(),
    ];
    for keep in cuts {
        let rig = torn(&source, keep);
        catch_up(&rig);
        assert_counts_to(&ids(&rig, &["events"]), 9);
        rig.ok(&["drop", "--yes"]);
        source.sql("DROP TABLE purchases");
    }
}

#[test]
fn a_file_is_its_own_position_where_the_state_folder_is_lost() {
    let source = Pg::start();
    let rig = torn(&source, |text| text.len() / 2);
    fs::remove_dir_all(rig.state("")).unwrap();
    catch_up(&rig);
    assert_counts_to(&ids(&rig, &["events"]), 9);
}

#[test]
fn a_torn_file_that_was_rotated_while_walstep_was_dead_repeats_nothing() {
    let source = Pg::start();
    let rig = torn(&source, |text| text.len() / 2);
    rotate(&rig, "events.1");
    catch_up(&rig);
    assert_counts_to(&ids(&rig, &["events.1", "events"]), 9);
}

#[test]
fn what_others_wrote_is_never_cut() {
    let source = Pg::start();
    let rig = shop(&source);
    let another_streams = r#"{"id":"00000000-ffffffffffffffff-0000000001","op":"insert","lsn":"FFFFFFFF/FFFFFFFF","seq":1,"last":false}"#;
    for (id, foreign) in (1..).zip(["notes\n", &format!("{another_streams}\n"), "no line end"]) {
        let before = rig.read("events") + foreign;
        rig.write("events", &before);
        source.buy(id..=id);
        catch_up(&rig);
        let after = rig.read("events");
        assert!(after.starts_with(&before), "{after}");
        assert_eq!(row_ids(&json_lines(after.lines().last().unwrap())), [id]);
    }
}

#[test]
fn a_value_that_looks_like_the_end_of_an_event_misleads_nothing() {
    let source = Pg::start();
    let schema = "CREATE TABLE v (id int PRIMARY KEY, doc json)";
    let rig = Rig::follow(&source, schema, &["v"]).with_env("WALSTEP_SINK", "file:events");
    let doc = r#"{"lsn":"FF/0","seq":1,"last":true}"#;
    source.sql(&format!("INSERT INTO v VALUES (1, '{doc}'), (2, '{doc}')"));
    source.sql("SELECT pg_copy_logical_replication_slot('walstep', 'earlier')");
    catch_up(&rig);
    source.wait_for_slot("NOT active");
    source.sql("SELECT pg_drop_replication_slot('walstep')");
    source.sql("SELECT pg_copy_logical_replication_slot('earlier', 'walstep')");
    fs::remove_dir_all(rig.state("")).unwrap();
    let text = rig.read("events");
    rig.write("events", &text[..text.rfind(doc).unwrap() + doc.len()]);
    catch_up(&rig);
    assert_eq!(rig.read("events"), text);
}

#[test]
fn a_full_disk_is_retried_and_acknowledges_nothing() {
    let source = Pg::start();
    let rig = shop(&source);
    source.buy_many(1..=1, 500);
    catch_up(&rig);
    source.buy_many(2..=3, 500);
    let end = source.flushed_lsn();
    let limit = size(&rig) * 5 / 2;

    let full = start_with_room(&rig, limit, &["run", "--once", "--retry-for", "300ms"]);
    full.wait().exits(75).says(&["WARN", "events"]);
    assert!(!source.confirmed(&end));
    catch_up(&rig);
    assert_counts_to(&ids(&rig, &["events"]), 1500);
}

#[test]
fn a_full_file_that_is_rotated_away_keeps_no_part_of_a_transaction() {
    let source = Pg::start();
    let rig = shop(&source);
    source.buy_many(1..=2, 500);
    catch_up(&rig);
    source.buy_many(3..=3, 500);

    let mut running = start_with_room(&rig, size(&rig) * 5 / 4, &["run"]);
    running.wait_for_log("WARN");
    rotate(&rig, "events.1");
    source.wait_for_ack(&source.flushed_lsn());
    assert_counts_to(&ids(&rig, &["events.1", "events"]), 1500);
}

#[test]
fn rotation_under_load_splits_no_transaction_and_loses_none() {
    let source = Pg::start();
    let rig = shop(&source);
    let mut running = rig.start(&["run", "--batch", "2"]);
    let files = ["events.1", "events.2", "events.3", "events.4", "events"];
    for (turn, name) in (0..).zip(&files[..4]) {
        source.buy_many(turn * 10 + 1..=turn * 10 + 10, 400);
        running.wait_for("a new file", |_| size(&rig) > 0);
        rotate(&rig, name);
        if turn % 2 == 0 {
            // As logrotate's `create` does.
            fs::File::options().create(true).append(true).open(rig.path("events")).unwrap();
        }
    }
    source.buy_many(41..=41, 400);
    source.wait_for_ack(&source.flushed_lsn());
    running.stop();
    assert_counts_to(&ids(&rig, &files), 41 * 400);
}

#[test]
fn a_file_that_was_emptied_or_removed_goes_on_with_what_is_new() {
    let source = Pg::start();
    let rig = shop(&source);
    let mut running = rig.start(&["run"]);
    for id in 1..=3 {
        source.buy(id..=id);
        source.wait_for_ack(&source.flushed_lsn());
        running.wait_for("a line", |_| size(&rig) > 0);
        assert_eq!(ids(&rig, &["events"]), [id]);
        match id {
            1 => _ = rig.write("events", ""),
            _ => fs::remove_file(rig.path("events")).unwrap(),
        }
    }
}

#[test]
fn a_file_that_is_removed_or_emptied_in_mid_write_gets_the_whole_transaction_again() {
    let source = Pg::start();
    let rig = shop(&source);
    let rotations: [fn(&Rig); 2] =
        [|rig| fs::remove_file(rig.path("events")).unwrap(), |rig| _ = rig.write("events", "")];
    for (turn, rotation) in (1..).zip(rotations) {
        rig.write("events", "");
        source.buy_many(turn..=turn, 20_000);
        let mut running = rig.start(&["run", "--once"]);
        running.wait_for("the write begins", |_| size(&rig) > 0);
        let frozen = freeze([running.pid()]);
        let is_in_mid_write = !rig.read("events").contains("\"last\":true");
        if is_in_mid_write {
            rotation(&rig);
        }
        frozen.thaw();
        running.wait().exits(0);
        assert_eq!(ids(&rig, &["events"]).len(), 20_000);
    }
}
