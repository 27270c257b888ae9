//! What happens around a running walstep: its terminal closes, its folder is deleted, the source
//! has something to say.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{Pg, Receiver, Reply, Rig, SHOP, binary, row_ids, wait_for};

#[test]
fn a_hangup_under_nohup_and_a_deleted_state_folder_leave_the_one_instance_running() {
    let source = Pg::start();
    let rig = Rig::shop(&source);
    let mut first = rig.start_program("nohup", &[binary().to_str().unwrap(), "run"], |_| {});
    source.buy(1..=1);
    first.wait_for_events(1);
    first.signal(libc::SIGHUP);

    for id in 2..=3 {
        wait_for("the folder to go", || fs::remove_dir_all(rig.path(".local")).is_ok());
        let second = rig.run(&["run"]).exits(0);
        assert_eq!(second.stdout + &second.stderr, "");
        source.buy(id..=id);
        first.wait_for_events(id as usize);
        wait_for("the position to be saved anew", || rig.state("position").exists());
    }
    rig.ok(&["stop"]).prints(&[&format!("Stopped process {}", first.pid())]);
    assert_eq!(row_ids(&first.wait().exits(0).events()), [1, 2, 3]);
    assert!(rig.drain(&[]).is_empty());
}

#[test]
fn state_is_readable_by_its_owner_only_whatever_the_umask_or_its_former_mode() {
    let source = Pg::start();
    source.sql(SHOP);
    let rig = Rig::new(&source);
    let script = "umask 0; \"$0\" init --table purchases && \"$0\" run --once --sink file:events";
    let run =
        || rig.start_program("sh", &["-c", script, binary().to_str().unwrap()], |_| {}).wait();
    let mode = |name| fs::metadata(rig.state(name)).unwrap().permissions().mode() & 0o777;
    source.buy(1..=1);
    run().exits(0);
    assert_eq!(["", "tables", "file"].map(mode), [0o700, 0o600, 0o600]);

    let rewritten = ["lock", "position", "status"];
    assert_eq!(rewritten.map(mode), [0o600; 3]);
    for name in rewritten {
        fs::set_permissions(rig.state(name), fs::Permissions::from_mode(0o644)).unwrap();
    }
    source.buy(2..=2);
    run().exits(0);
    assert_eq!(rewritten.map(mode), [0o600; 3]);
}

#[test]
fn an_interrupted_init_exits_75_and_an_error_carries_the_servers_hint() {
    let source = Pg::with(&[("max_replication_slots", "1")]);
    source.sql(SHOP);
    let rig = Rig::new(&source);
    let mut writer = source.session();
    writer.sql("BEGIN; SELECT pg_current_xact_id()");
    let mut init = rig.start(&["init", "--table", "purchases"]);
    source.wait_for_slot("active");
    init.signal(libc::SIGTERM);
    init.wait().exits(75).says(&["stopped before it had finished"]);
    writer.sql("COMMIT");

    rig.ok(&["init"]);
    let second = ["init", "--slot", "second", "--table", "purchases", "--retry-for", "1ms"];
    rig.run(&second).exits(75).says(&["hint: Free one or increase", "Drop an unused slot"]);
}

#[test]
fn a_drop_or_a_snapshot_that_signals_cut_short_exits_75() {
    let source = Pg::start();
    let receiver = Receiver::start(|_| Reply::Hang);
    let rig = Rig::shop(&source).with_env("WALSTEP_SINK", receiver.url());
    source.buy(1..=1);
    let mut snapshot = rig.start(&["snapshot", "--timeout", "90s"]);
    receiver.wait_for_requests(1);

    let elsewhere = Rig::new(&source).with_env("WALSTEP_RETRY_FOR", "forever");
    let mut drop = elsewhere.start(&["drop", "--yes"]);
    drop.wait_for_log("cannot drop the slot");
    drop.signal(libc::SIGTERM);
    drop.wait().exits(75).says(&["stopped before it had finished"]);

    snapshot.signal(libc::SIGTERM);
    snapshot.wait_for_log("signal again");
    snapshot.signal(libc::SIGTERM);
    snapshot.wait().exits(75);
}
