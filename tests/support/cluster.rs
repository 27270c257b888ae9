//! A Postgres server for one test, made cheaply: `initdb` runs once, and its result is copied.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use walstep::demo::sandbox::{self, Postgres, PostgresOptions};

use super::{Db, Frozen, PostgresControl, Rng};

static BIN: LazyLock<PathBuf> =
    LazyLock::new(|| sandbox::find_postgres().unwrap_or_else(|error| panic!("{error}")));

/// A server that trusts every login. It derefs to its database `postgres`.
pub struct Pg {
    pub server: Postgres,
    db: Db,
}

impl Pg {
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// With these lines in `postgresql.conf`.
    pub fn with(settings: &[(&str, &str)]) -> Self {
        Self::with_options(
            settings.iter().fold(PostgresOptions::default(), |it, (k, v)| it.set(k, v)),
        )
    }

    pub fn with_options(options: PostgresOptions) -> Self {
        let arguments = options.initdb.clone();
        Self::filled(options, |server| fresh_cluster(server, &arguments))
    }

    /// As if it were the cluster that has this system id.
    pub fn with_system_id(id: u64) -> Self {
        Self::filled(PostgresOptions::default(), |server| {
            fresh_cluster(server, &[])?;
            set_system_id(&server.data(), id)
        })
    }

    /// A server on the cluster that `fill` puts at `server.data()`.
    pub fn filled(
        options: PostgresOptions,
        fill: impl FnOnce(&Postgres) -> io::Result<()>,
    ) -> Self {
        let bin = options.bin.clone().or_else(|| Some(BIN.clone()));
        let server = PostgresOptions { bin, trust: true, ..options }.start_from(fill);
        let server = server.unwrap_or_else(|error| panic!("{error}"));
        Self { db: Db::at(server.url("postgres")), server }
    }

    /// A running copy of this cluster by `pg_basebackup`. With `-R` it is a standby.
    pub fn base_backup(&self, arguments: &[&str], options: PostgresOptions) -> Self {
        Self::filled(options, |copy| {
            let mut backup = copy.command("pg_basebackup");
            backup.args(["--checkpoint=fast", "--no-sync", "-d", self.url()]).args(arguments);
            backup.arg("-D").arg(copy.data());
            sandbox::output(backup).map(drop)
        })
    }

    pub fn port(&self) -> u16 {
        self.server.port()
    }

    /// Creates another database in this cluster.
    pub fn create_database(&self, name: &str) -> Db {
        self.sql(&format!("CREATE DATABASE {name}"));
        Db::at(self.server.url(name))
    }

    /// Puts these lines first in `pg_hba.conf`, and restarts.
    pub fn prepend_hba(&mut self, lines: &str) {
        let old = fs::read_to_string(self.server.data().join("pg_hba.conf")).unwrap();
        self.server.write("pg_hba.conf", format!("{lines}\n{old}")).unwrap();
        self.restart();
    }

    /// A fast shutdown.
    pub fn stop(&mut self) {
        self.server.stop().expect("Postgres stops");
    }

    /// A stop with no checkpoint.
    pub fn crash(&mut self) {
        self.server.crash();
    }

    /// Stops the server if it runs, and starts it on the same port.
    pub fn restart(&mut self) {
        self.server.restart().expect("Postgres restarts");
    }

    /// Freezes the whole server.
    #[must_use = "dropping it thaws the server"]
    pub fn freeze(&self) -> Frozen {
        super::freeze(self.server.pids().unwrap())
    }
}

impl std::ops::Deref for Pg {
    type Target = Db;

    fn deref(&self) -> &Db {
        &self.db
    }
}

impl Drop for Pg {
    fn drop(&mut self) {
        super::show_on_failure(&format!("Postgres on {}", self.port()), || self.server.log());
    }
}

fn fresh_cluster(server: &Postgres, arguments: &[String]) -> io::Result<()> {
    let program = server.program("postgres");
    let mut key = DefaultHasher::new();
    (&program, fs::metadata(&program)?.modified()?, arguments).hash(&mut key);
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("original-{:x}", key.finish()));

    fs::create_dir_all(env!("CARGO_TARGET_TMPDIR"))?;
    let lock = File::create(cache.with_extension("lock"))?;
    lock.lock()?;
    if !cache.exists() {
        make_original(server, arguments)?;
        let partial = cache.with_extension("partial");
        let _ = fs::remove_dir_all(&partial);
        clone_folder(&server.data(), &partial, &|from, to| fs::copy(from, to).map(drop))?;
        File::open(&partial)?.set_modified(SystemTime::now())?;
        return fs::rename(partial, cache);
    }
    drop(lock);
    copy_cluster(&cache, &server.data())?;
    set_system_id(&server.data(), Rng::unseeded().next_u64() >> 1)
}

/// Makes a cluster of which [`copy_cluster`] has little to copy: nothing enters either template
/// database, and the WAL holds only a checkpoint.
fn make_original(server: &Postgres, arguments: &[String]) -> io::Result<()> {
    server.initdb(arguments)?;
    let script = server.folder().join("close-template.sql");
    fs::write(&script, "ALTER DATABASE template1 ALLOW_CONNECTIONS false\n")?;
    let mut single_user = server.command("postgres");
    single_user.args(["--single", "-F", "-c", "exit_on_error=on", "-D"]).arg(server.data());
    single_user.arg("postgres").stdin(File::open(script)?);
    sandbox::output(single_user)?;
    // Autovacuum enters even a closed database, unless that has no statistics.
    for file in fs::read_dir(server.data().join("pg_stat"))? {
        fs::remove_file(file?.path())?;
    }
    let mut reset_wal = server.command("pg_resetwal");
    reset_wal.arg(server.data());
    sandbox::output(reset_wal).map(drop)
}

/// Copies a fifth of the original's bytes. The template databases are never written, so their files
/// are shared, and the zeros after the WAL's first page become a hole.
fn copy_cluster(original: &Path, data: &Path) -> io::Result<()> {
    const WAL_PAGE: u64 = 8192;
    let mut templates: Vec<_> =
        fs::read_dir(original.join("base"))?.map(|it| Ok(it?.path())).collect::<io::Result<_>>()?;
    // The database `postgres` has the highest oid.
    templates.sort();
    templates.pop();
    let (wal, made) = (original.join("pg_wal"), fs::metadata(original)?.modified()?);

    clone_folder(original, data, &|from, to| {
        let folder = from.parent().expect("a file is in a folder");
        if folder == wal {
            let (segment, mut copy) = (File::open(from)?, File::create(to)?);
            io::copy(&mut (&segment).take(WAL_PAGE), &mut copy)?;
            return copy.set_len(segment.metadata()?.len());
        }
        // A link cannot cross file systems.
        if templates.iter().any(|it| it == folder) && fs::hard_link(from, to).is_ok() {
            let is_intact = fs::metadata(to)?.modified()? <= made;
            assert!(is_intact, "a test has written to {from:?}, which all servers share");
            return Ok(());
        }
        fs::copy(from, to).map(drop)
    })
}

fn clone_folder(
    from: &Path,
    to: &Path,
    clone_file: &impl Fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    fs::DirBuilder::new().mode(0o700).create(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let to = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            clone_folder(&entry.path(), &to, clone_file)?;
        } else {
            clone_file(&entry.path(), &to)?;
        }
    }
    Ok(())
}

/// Makes a copy a cluster of its own, since walstep tells clusters apart by their system id.
///
/// The id opens `pg_control`, and stands at byte 24 of each WAL segment.
fn set_system_id(data: &Path, id: u64) -> io::Result<()> {
    let id = id.to_ne_bytes();
    let path = data.join("global/pg_control");
    let mut control = fs::read(&path)?;
    // The checksum follows the fields, whose length depends on the version.
    let end = (8..512).step_by(4).find(|&end| control[end..end + 4] == crc32c(&control[..end]));
    let end = end.expect("pg_control has a checksum");
    control[..8].copy_from_slice(&id);
    let checksum = crc32c(&control[..end]);
    control[end..end + 4].copy_from_slice(&checksum);
    fs::write(path, control)?;

    for entry in fs::read_dir(data.join("pg_wal"))? {
        let path = entry?.path();
        if path.is_file() {
            File::options().write(true).open(path)?.write_all_at(&id, 24)?;
        }
    }
    Ok(())
}

fn crc32c(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ (0x82F6_3B78 * (crc & 1));
    (!bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))).to_ne_bytes()
}
