//! Runs the commands of `docs/guides/moving.md`. Only the hosts and PgBouncer's path are replaced.

use std::fs;

use crate::support::{self, Db, Done, Pg, PgBouncer, Rig, Running, binary, manual};

const PAGE: &str = include_str!("../../../docs/guides/moving.md");

/// Someone who types the guide's blocks, and whose terminals all have the variables exported so far.
struct Reader {
    rig: Rig,
    replacements: Vec<(&'static str, String)>,
    exports: String,
    blocks_typed: usize,
}

impl Reader {
    fn new(old: &Pg, new: &Pg, pooler: &PgBouncer) -> Self {
        let folders = [binary(), new.server.program("pg_dump")];
        let [walstep, postgres] = folders.each_ref().map(|it| it.parent().unwrap().display());
        let rig = Rig::bare().with_env("PATH", format!("{walstep}:{postgres}:/usr/bin:/bin"));
        let config = pooler.server.folder().join("config");
        let entry = format!("[databases]\nshop = host=127.0.0.1 port={}\n", old.port());
        let text = fs::read_to_string(&config).unwrap().replace("[databases]\n", &entry);
        fs::write(&config, text).unwrap();
        pooler.session("pgbouncer").sql("RELOAD");
        let replacements = vec![
            ("@old/", format!("@127.0.0.1:{}/", old.port())),
            ("@new/", format!("@127.0.0.1:{}/", new.port())),
            ("@pooler:6432/", format!("@127.0.0.1:{}/", pooler.server.port())),
            ("host=old", format!("port={}", old.port())),
            ("host=new", format!("port={}", new.port())),
            ("|old|", format!("|127.0.0.1|{}|", old.port())),
            ("|new|", format!("|127.0.0.1|{}|", new.port())),
            ("/etc/pgbouncer/pgbouncer.ini", config.display().to_string()),
        ];
        Reader { rig, replacements, exports: String::new(), blocks_typed: 0 }
    }

    #[track_caller]
    fn run(&mut self, heading: &str, number: usize) -> Done {
        let done = self.type_block("", heading, number).wait();
        println!("{heading}:\n{}{}", done.stdout, done.stderr);
        done.exits(0)
    }

    /// For a block of one command, which is left running.
    fn start(&mut self, heading: &str, number: usize) -> Running {
        self.type_block("exec ", heading, number)
    }

    fn type_block(&mut self, prefix: &str, heading: &str, number: usize) -> Running {
        let block = manual::blocks("guides/moving.md", heading, "sh").remove(number);
        let block = self.replacements.iter().fold(block, |it, (from, to)| it.replace(from, to));
        let script = format!("{}{prefix}{block}", self.exports);
        let exports = block.split_inclusive('\n').filter(|line| line.starts_with("export "));
        self.exports.extend(exports);
        self.blocks_typed += 1;
        self.rig.start_program("sh", &["-ec", &script], |_| {})
    }
}

fn transactions(db: &Db) -> i64 {
    db.number("SELECT count(*) FROM pgbench_history")
}

#[track_caller]
fn await_transactions(pgbench: &mut Running, db: &Db) {
    let before = transactions(db);
    pgbench.wait_for("more transactions arrive", |_| transactions(db) >= before + 20);
}

#[test]
fn the_guide_moves_pgbench_to_the_newest_postgres_and_back_and_no_transaction_fails() {
    let Some([old_server, new_server]) = support::oldest_and_newest() else { return };
    let Some(pooler) = PgBouncer::in_front_of(&old_server, &[]) else { return };
    old_server.each(&["CREATE ROLE app LOGIN", "CREATE DATABASE shop OWNER app"]);
    let users = pooler.server.folder().join("users");
    fs::write(&users, fs::read_to_string(&users).unwrap() + "\"app\" \"\"\n").unwrap();
    let [old, new] = [&old_server, &new_server].map(|it| Db::at(it.server.url("shop")));
    let mut reader = Reader::new(&old_server, &new_server, &pooler);

    reader.run("An application to try it with", 0);
    let mut pgbench = reader.start("An application to try it with", 1);
    reader.run("Start the mirror", 0);
    let _forward = reader.start("Start the mirror", 1);
    new.wait_until("SELECT count(*) > 0 FROM pgbench_history");
    reader.run("Start the mirror", 2);
    reader.run("Rehearse", 0).prints(&["Ready"]);

    reader.run("Move", 0).prints(&["The application has moved", "The pause has lasted"]);
    let left_behind = transactions(&old);
    assert_eq!(new.value("SELECT to_regclass('by_teller')"), "by_teller");
    await_transactions(&mut pgbench, &new);

    let as_app = Db::at(format!("postgres://app@127.0.0.1:{}/shop", old_server.port()));
    let mut straggler = as_app.session();
    reader.run("Fence the old server", 0);
    for session in [&mut straggler, &mut as_app.session()] {
        assert!(session.try_rows("DELETE FROM pgbench_history").is_err(), "the fence is open");
    }
    assert_eq!(transactions(&old), left_behind);

    let first_written = "SELECT xmin FROM pgbench_history WHERE id = 1";
    let before = old.number(first_written);
    reader.run("Keep a way back", 0);
    let _back = reader.start("Keep a way back", 1);
    await_transactions(&mut pgbench, &old);
    reader.run("Move back", 0).prints(&["The application has moved"]);
    assert_eq!(old.number(first_written), before, "the way back resynced a table");
    await_transactions(&mut pgbench, &old);
    assert!(transactions(&old) > transactions(&new));

    // This is how pgbench learns that its time is over. It exits 2 if a client has met an error.
    pgbench.signal(libc::SIGALRM);
    let report = pgbench.wait().exits(0);
    let processed = format!("actually processed: {}\n", transactions(&old));
    report.prints(&[&processed, "failed transactions: 0 "]);
    assert_eq!(reader.run("Check the books", 0).stdout, "t\n");
    assert_eq!(reader.blocks_typed, PAGE.matches("```sh").count(), "a block was not run");
}
