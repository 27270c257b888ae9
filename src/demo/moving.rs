//! The demo's last step: the shop moves to another database while it takes orders.
//!
//! Its application is a thread. For each order it takes the lock `busy`, which is a folder, and reads
//! the name of its database from a file. So three shell commands can pause, switch and resume it.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::servers::{PATIENCE, SHOP, Servers, cannot_go_on};
use crate::error::{Error, Result};
use crate::runtime::shutdown;
use crate::runtime::wait::wait_until;

pub const NEW_SHOP: &str = "new_shop";
const PAUSE: &str = "until mkdir busy 2>/dev/null; do sleep 0.01; done";
const RESUME: &str = "rmdir busy";
const BETWEEN_ORDERS: Duration = Duration::from_millis(10);
const COUNT: &str = "SELECT count(*) FROM purchases";

/// Gives whether the shop has moved.
pub fn move_the_shop(servers: &Servers) -> Result<bool> {
    let screen = servers.screen;
    screen.step("6. The shop moves to another database, and stays open")?;
    if !servers.postgres.program("pg_dump").exists() {
        return screen.say("Left out: this step needs pg_dump.").map(|()| false);
    }
    servers.connect(SHOP)?.query(&format!("CREATE DATABASE {NEW_SHOP}"))?;
    servers.start(&["init", "--slot", "move", "--all-tables"], None)?.finish()?;
    servers.start(&["run", "--slot", "move", "--mirror", "--once"], Some(NEW_SHOP))?.finish()?;

    let count = |database| -> Result<u64> {
        Ok(servers.connect(database)?.query(COUNT)?.parse().unwrap_or_default())
    };
    let earlier = count(SHOP)?;
    screen
        .say("An application now takes up to 100 orders a second, each under the lock `busy`.")?;
    let switch = format!("echo {NEW_SHOP} >database");
    let cutover =
        ["cutover", "--slot", "move", "--pause", PAUSE, "--switch", &switch, "--resume", RESUME];
    let orders = while_selling(servers, || servers.start(&cutover, Some(NEW_SHOP))?.finish())?;

    let before_move = count(SHOP)?.saturating_sub(earlier);
    let after_move = orders.saturating_sub(before_move);
    let claim = format!(
        "no order failed or was lost: {NEW_SHOP} has the {before_move} from before the pause, and the \
         {after_move} since"
    );
    let holds = before_move > 0 && after_move > 0 && count(NEW_SHOP)? == earlier + orders;
    screen.check(holds, &claim).map(|()| true)
}

/// Takes orders before, during and after `work`. Gives how many were committed.
fn while_selling(servers: &Servers, work: impl FnOnce() -> Result<()>) -> Result<u64> {
    let (lock, database) = (servers.folder.join("busy"), servers.folder.join("database"));
    fs::write(&database, SHOP).map_err(cannot_go_on)?;
    let (mut old, mut new) = (servers.connect(SHOP)?, servers.connect(NEW_SHOP)?);
    let (is_open, orders) = (AtomicBool::new(true), AtomicU64::new(0));
    let sell = || -> Result<()> {
        while is_open.load(SeqCst) {
            if fs::create_dir(&lock).is_ok() {
                let name = fs::read_to_string(&database).map_err(cannot_go_on)?;
                let session = if name.trim() == NEW_SHOP { &mut new } else { &mut old };
                let sold = session.query("INSERT INTO purchases (product) VALUES ('mug')");
                fs::remove_dir(&lock).map_err(cannot_go_on)?;
                sold?;
                orders.fetch_add(1, SeqCst);
            }
            thread::sleep(BETWEEN_ORDERS);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let application = thread::Builder::new().spawn_scoped(scope, sell).map_err(cannot_go_on)?;
        let await_orders = || {
            let enough = orders.load(SeqCst) + 20;
            let is_over = || orders.load(SeqCst) >= enough || application.is_finished();
            wait_until(PATIENCE, || shutdown::check().map(|()| is_over())).map(drop)
        };
        let outcome = await_orders().and_then(|()| work()).and_then(|()| await_orders());
        is_open.store(false, SeqCst);
        let sold = application.join().map_err(|_| Error::fatal("the demo's application panicked"));
        outcome.and(sold?)
    })?;
    Ok(orders.into_inner())
}
