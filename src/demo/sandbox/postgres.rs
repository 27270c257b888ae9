//! A throwaway Postgres server, ready for logical replication.
//!
//! Its folder holds `data`, `log` and the Unix socket. The superuser is `postgres`, with a random
//! password, since any local user can reach a loopback port.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use super::folder::Folder;
use super::port::{free_port, until_port_is_ours};
use super::process::{PATIENCE, Process, output, server_user, unprivileged};
use super::programs::find_postgres;
use super::random::random;

/// Defaults for a small, fast server that is not crash-safe. [`PostgresOptions::set`] overrides.
const SETTINGS: [(&str, &str); 7] = [
    ("listen_addresses", "127.0.0.1"),
    ("wal_level", "logical"),
    ("fsync", "off"),
    ("shared_buffers", "32MB"),
    ("jit", "off"),
    ("timezone", "UTC"),
    ("log_timezone", "UTC"),
];

#[derive(Clone, Default)]
pub struct PostgresOptions {
    /// The folder of the programs; by default, what [`find_postgres`] finds.
    pub bin: Option<PathBuf>,
    /// Lets anyone on this machine in without a password.
    pub trust: bool,
    /// Further arguments for `initdb`. The defaults are UTF8 and the C locale.
    pub initdb: Vec<String>,
    /// Lines for `postgresql.conf`.
    pub settings: Vec<(String, String)>,
}

impl PostgresOptions {
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.push((name.into(), value.to_string()));
        self
    }

    pub fn start(&self) -> io::Result<Postgres> {
        self.start_from(|server| server.initdb(&self.initdb))
    }

    /// Starts the cluster that `fill` puts at [`Postgres::data`], such as a copy or a base backup.
    pub fn start_from(
        &self,
        fill: impl FnOnce(&Postgres) -> io::Result<()>,
    ) -> io::Result<Postgres> {
        let mut server = Postgres {
            process: None,
            bin: self.bin.clone().map_or_else(find_postgres, Ok)?,
            folder: Folder::new()?,
            port: 0,
            password: if self.trust { None } else { Some(format!("{:032x}", random()?)) },
        };
        give_to_server(server.folder())?;
        fill(&server)?;
        give_to_server(&server.data())?;
        let own = self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        server.configure(SETTINGS.into_iter().chain(own))?;
        until_port_is_ours(|| {
            server.port = free_port()?;
            server.launch()
        })?;
        Ok(server)
    }
}

pub struct Postgres {
    /// Declared first, so that the server stops before its folder is removed. `None` while stopped.
    pub process: Option<Process>,
    folder: Folder,
    bin: PathBuf,
    port: u16,
    password: Option<String>,
}

impl Postgres {
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The server's folder, which also holds its Unix socket.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn data(&self) -> PathBuf {
        self.folder.join("data")
    }

    /// The path of one of this version's programs, such as `psql`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.bin.join(name)
    }

    /// One of this version's programs, run as the server's user with a bare environment.
    pub fn command(&self, name: &str) -> Command {
        unprivileged(self.program(name))
    }

    /// The superuser's URL for a database, password included.
    pub fn url(&self, database: &str) -> String {
        let password = self.password.as_ref().map(|it| format!(":{it}")).unwrap_or_default();
        format!("postgres://postgres{password}@127.0.0.1:{}/{database}", self.port)
    }

    /// A superuser's connection, on which a statement may take ten minutes.
    pub fn connect(&self, database: &str) -> io::Result<postgres::Client> {
        let mut config: postgres::Config = self.url(database).parse().map_err(io::Error::other)?;
        config.connect_timeout(PATIENCE).options("-c statement_timeout=10min");
        config.connect(postgres::NoTls).map_err(io::Error::other)
    }

    /// Appends settings to `postgresql.conf`, for the next start or resync.
    pub fn configure<'a>(
        &self,
        settings: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> io::Result<()> {
        let mut file = File::options().append(true).open(self.data().join("postgresql.conf"))?;
        settings.into_iter().try_for_each(|(name, value)| {
            writeln!(file, "{name} = '{}'", value.replace('\\', r"\\").replace('\'', "''"))
        })
    }

    /// Creates an empty cluster at [`Self::data`].
    pub fn initdb(&self, arguments: &[String]) -> io::Result<()> {
        let mut initdb = self.command("initdb");
        initdb.arg("-D").arg(self.data());
        initdb.args(["--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync"]);
        if let Some(password) = &self.password {
            let file = self.folder.join("password");
            File::create_new(&file)?.write_all(password.as_bytes())?;
            give_to_server(&file)?;
            initdb.arg("--auth=scram-sha-256").arg("--pwfile").arg(file);
        } else {
            initdb.arg("--auth=trust");
        }
        // With `TZ` set, initdb skips its search through all time zones.
        initdb.env("TZ", "UTC").args(arguments);
        output(initdb).map(drop)
    }

    /// Starts the stopped server on its port.
    pub fn launch(&mut self) -> io::Result<()> {
        let mut postgres = self.command("postgres");
        postgres.arg("-D").arg(self.data()).arg("-k").arg(self.folder());
        postgres.arg("-p").arg(self.port.to_string());
        // As pg_ctl does: the file's first line is the pid, and its eighth the state.
        let ready = |pid: u32| {
            let text = fs::read_to_string(self.data().join("postmaster.pid")).unwrap_or_default();
            let lines: Vec<_> = text.lines().map(str::trim).collect();
            lines.first() == Some(&pid.to_string().as_str())
                && matches!(lines.get(7), Some(&("ready" | "standby")))
        };
        let log = self.folder.join("log");
        self.process = Some(Process::serve(&mut postgres, Signal::SIGQUIT, &log, ready)?);
        Ok(())
    }
}

/// Makes the server's user the owner of a file, or of a folder with all in it.
pub fn give_to_server(path: &Path) -> io::Result<()> {
    let Some((uid, gid)) = server_user() else { return Ok(()) };
    if fs::symlink_metadata(path)?.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| give_to_server(&entry?.path()))?;
    }
    std::os::unix::fs::lchown(path, Some(uid), Some(gid))
}
