//! The throwaway servers that the demo and all other tests stand on.

use std::net::TcpStream;

use crate::support::{
    self, Db, NtfyControl, Pg, PgBouncer, PostgresControl, PostgresOptions, SHOP,
};

#[test]
fn a_server_keeps_its_port_and_its_commits_through_a_crash() {
    let mut source = Pg::with(&[("work_mem", "7MB")]);
    source.sql(SHOP);
    source.buy_many(1..=3, 2);
    let before = source.digest("purchases");
    source.crash();
    assert!(source.try_session().is_err());
    source.restart();
    assert!(before.starts_with("6|"), "{before}");
    assert_eq!(source.digest("purchases"), before);
    assert_eq!(source.value("SHOW work_mem"), "7MB");
    assert!(source.server.log().contains("automatic recovery"));
}

#[test]
fn each_server_is_a_cluster_of_its_own_and_a_standby_is_not() {
    let id = |server: &Pg| server.value("SELECT system_identifier FROM pg_control_system()");
    let (one, two) = (Pg::start(), Pg::start());
    assert_ne!(id(&one), id(&two));
    let standby = two.base_backup(&["-R"], PostgresOptions::default());
    two.sql(SHOP);
    standby.wait_until("SELECT count(*) = 0 FROM purchases");
    assert_eq!(id(&standby), id(&two));
}

#[test]
fn the_demos_server_admits_no_one_without_its_password_and_leaves_nothing() {
    let server = PostgresOptions::default().start().unwrap();
    let (port, folder) = (server.port(), server.folder().to_owned());
    assert!(server.connect("postgres").is_ok());
    assert!(Db::at(format!("postgres://postgres@127.0.0.1:{port}")).try_session().is_err());
    drop(server);
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
    assert!(!folder.exists());
}

#[test]
fn ntfy_keeps_its_messages_through_a_restart() {
    let Some(mut ntfy) = support::ntfy() else { return };
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    agent.post(ntfy.url("sales")).send("hello").unwrap();
    ntfy.restart().unwrap();
    assert_eq!(ntfy.read("sales").unwrap()[0]["message"], "hello");
}

#[test]
fn pgbouncer_shares_one_session_among_its_clients_also_after_a_restart() {
    let target = Pg::start();
    let pool_of_one = [("default_pool_size", "1")];
    let Some(mut pooler) = PgBouncer::in_front_of(&target, &pool_of_one) else { return };
    pooler.server.restart().unwrap();
    pooler.session("postgres").sql("SET work_mem = '7MB'");
    assert_eq!(pooler.session("postgres").value("SHOW work_mem"), "7MB");
}
