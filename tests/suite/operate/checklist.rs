//! How much `doctor` says: a summary of what is fine, and each fault once.

use crate::support::{Pg, Receiver, Rig, free_port};

#[test]
fn doctor_sums_up_what_is_fine_and_tells_a_fault_of_many_routes_or_tables_once() {
    let source = Pg::with(&[("max_slot_wal_keep_size", "1GB")]);
    source.sql("CREATE ROLE reader LOGIN REPLICATION");
    for number in 1..=30 {
        source.sql(&format!(
            "CREATE TABLE t{number} (id int PRIMARY KEY, body text);
             ALTER TABLE t{number} ALTER body SET STORAGE EXTERNAL;
             INSERT INTO t{number} VALUES (1, repeat('x', 9000))"
        ));
    }
    let rig = Rig::new(&source);
    rig.ok(&["init", "--schema", "public"]);
    let sound =
        rig.ok(&["doctor"]).prints(&["slot walstep", "30 published tables", "other checks"]);
    assert!(sound.stdout.lines().count() <= 4, "{}", sound.stdout);
    rig.ok(&["doctor", "--verbose"]).prints(&["\nok    wal_level\n"]);

    let dead = format!("http://127.0.0.1:{}/hook", free_port().unwrap());
    let receiver = Receiver::ok();
    let routes = [("a", &dead), ("b", &dead), ("c", &receiver.url())].map(|(name, sink)| {
        let when = "after.body or after.colour";
        format!("[[route]]\nname = '{name}'\nsink = '{sink}'\nwhen = '{when}'\n")
    });
    rig.write("walstep.toml", routes.concat() + "[[route]]\nname = 'd'\nsink = 'file:events'");
    source.sql("INSERT INTO t1 VALUES (2, 'new')");
    rig.run(&["run", "--once", "--config", "walstep.toml", "--retry-for", "100ms"]).exits(75);
    let report = rig.run(&["doctor", "--config", "walstep.toml"]).exits(1);
    let report = report.prints(&["FAIL  routes a, b: ", "warn  routes a, b, c: ", "1 failure,"]);
    for once in ["refused", "after.colour", "present value", "public.t30 REPLICA", "route d"] {
        assert_eq!(report.stdout.matches(once).count(), 1, "{once}:\n{}", report.stdout);
    }

    let reader = source.url().replacen("//postgres", "//reader", 1);
    let as_reader = ["doctor", "--source", &reader, "--state-dir", "other", "--sink", "stdout"];
    let report =
        rig.ok(&as_reader).prints(&["30 published tables lack", "0 failures, 1 warning"]).stdout;
    source.sql(super::after(&report, "As their owner: ", &[]));
    rig.ok(&as_reader).prints(&["0 failures, 0 warnings"]);
}
