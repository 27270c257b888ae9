//! What ntfy's own answers mean: its limits, and who may write where.

use std::time::Duration;

use super::notify;
use crate::support::{self, Pg, Receiver, Reply, Rig, json_lines, row_ids, sandbox};

#[test]
fn ntfy_is_asked_again_no_sooner_than_it_refills_and_its_daily_quota_is_named() {
    let limits =
        [("visitor-request-limit-exempt-hosts", "''"), ("visitor-message-daily-limit", "1")];
    let Some(ntfy) = support::ntfy_with(&limits) else { return };
    let source = Pg::start();
    let rig = Rig::shop(&source);
    source.buy(1..=2);

    // No second attempt fits into this time.
    let limited = Receiver::start(|_| Reply::Status(429));
    notify(&rig, &limited, &["--retry-for", "4s"]).exits(75).hides(&["quota"]);
    assert_eq!(limited.count(), 1);

    let run = rig.start(&["run", "--once", "--sink", &ntfy.sink("sales"), "--retry-for", "9m"]);
    run.wait_within(Duration::from_secs(60)).exits(75).says(&["daily quota", "--limit"]);
    assert_eq!(ntfy.read("sales").unwrap().len(), 1);
}

#[test]
fn doctor_tries_ntfys_login_and_a_topic_that_is_wrong_for_every_event_is_no_dead_letter() {
    let access = [("auth-file", "users.db"), ("auth-default-access", "read-only")];
    let Some(ntfy) = support::ntfy_with(&access) else { return };
    let mut user = ntfy.command("user");
    user.args(["add", "shop"]).env("NTFY_PASSWORD", "sesame");
    sandbox::output(user).unwrap();
    for topics in ["shop*", "docs"] {
        let mut grant = ntfy.command("access");
        grant.args(["shop", topics, "write-only"]);
        sandbox::output(grant).unwrap();
    }
    let source = Pg::start();
    let rig = Rig::shop(&source).with_env("WALSTEP_DEAD_LETTER", "dead");
    let sink = |password, topic| ntfy.sink(topic).replace("://", &format!("://shop:{password}@"));
    source.sql("INSERT INTO purchases (id, buyer) VALUES (1, 'other'), (2, 'shop-2')");

    for (sink, cause) in [
        (ntfy.sink("shop"), "403"),
        (sink("mistaken", "shop"), "401"),
        (sink("sesame", "other"), "403"),
        (sink("sesame", "docs"), "another topic"),
    ] {
        rig.run(&["doctor", "--sink", &sink]).exits(1).prints(&["FAIL", cause]).hides(&["sesame"]);
        rig.run(&["run", "--once", "--sink", &sink]).exits(1).says(&[cause]);
    }
    let by_buyer =
        |sink| rig.run(&["run", "--once", "--topic", "{{ after.buyer }}", "--sink", sink]);
    let anonymous = ntfy.sink("shop");
    by_buyer(&anonymous).exits(1).says(&["403"]);
    assert_eq!(rig.read("dead"), "");

    let sound = sink("sesame", "shop");
    rig.ok(&["doctor", "--sink", &sound]);
    by_buyer(&sound).exits(0);
    assert_eq!(row_ids(&json_lines(&rig.read("dead"))), [1]);
    assert_eq!(["shop", "shop-2"].map(|topic| ntfy.read(topic).unwrap().len()), [0, 1]);
}
