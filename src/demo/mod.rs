//! `walstep demo`: shows walstep at work in six steps, on throwaway servers.
//!
//! Nothing is staged. The demo runs this same binary as a user would, shows what it logs, and
//! checks each claim against the servers. A claim that does not hold is an error.

mod moving;
pub mod sandbox;
mod screen;
mod servers;
mod steps;

use std::time::Duration;

use self::screen::Screen;
use self::servers::{Servers, TOPIC};
use crate::error::{Error, Result};
use crate::runtime::shutdown;

pub fn run() -> Result<()> {
    let screen = Screen::new();
    screen.title("walstep delivers what Postgres commits, in commit order")?;
    screen.say("Starting throwaway servers. Nothing that is on this machine is touched.")?;
    let mut servers = Servers::set_up(screen)?;
    let mut stream = steps::follow_the_shop(&servers)?;

    steps::purchases_in_a_row(&servers, &mut stream)?;
    steps::overlap_and_rollback(&servers, &mut stream)?;
    steps::ntfy_hangs(&servers, &mut stream)?;
    drop(stream);
    steps::a_copy(&servers)?;
    steps::two_routes(&servers)?;
    if moving::move_the_shop(&servers)? {
        servers.shop = moving::NEW_SHOP;
    }

    screen.title("Everything shown held. For your own database:")?;
    // Uses the path that this process was started by, since `make run` puts nothing on the PATH.
    let walstep = std::env::args_os().next().unwrap_or_else(|| "walstep".into());
    let walstep = walstep.display();
    let source = "--source postgres://app@db/shop";
    screen.command(&format!("{walstep} init {source} --table purchases"))?;
    screen.command(&format!("{walstep} run  {source}"))?;
    if screen.is_terminal { keep_running(&servers) } else { Ok(()) }
}

/// Goes on delivering whatever the user commits, until Ctrl-C.
fn keep_running(servers: &Servers) -> Result<()> {
    let screen = servers.screen;
    screen.title("The shop is still open, and walstep follows it again:")?;
    let mut stream = steps::follow_purchases(servers, &["--slot", "sales"])?;
    screen.title("Try it from another terminal:")?;
    screen.command(&servers.psql_line())?;
    screen.sql("INSERT INTO purchases (product, quantity) VALUES ('mug', 2);")?;
    if let Some(ntfy) = &servers.ntfy {
        screen.say(&format!("The notifications arrive at {}:", ntfy.url(TOPIC)))?;
        screen.command(&format!("curl -sN '{}/raw?since=all'", ntfy.url(TOPIC)))?;
    }
    screen.say("Ctrl-C stops the servers and removes their files.\n")?;
    while stream.show_output()? {
        shutdown::sleep(Duration::from_millis(100))?;
    }
    Err(Error::fatal("the demo's walstep has stopped").fix("Its last lines are above"))
}
