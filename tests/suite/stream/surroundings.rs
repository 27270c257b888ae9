//! What happens around a running walstep: its terminal closes, its folder is deleted, the source
//! has something to say.

use std::fs;

use crate::support::{Pg, Rig, SHOP, binary, row_ids, wait_for};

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
