//! Runs the walstep binary as cron would: a bare environment, no terminal, a home of its own.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use walstep::demo::sandbox::{Folder, Process};

use super::{Db, PATIENCE, Pg, SHOP, assert_mentions, json_lines, show_on_failure, wait_for};

pub const BINARY: &str = env!("CARGO_BIN_EXE_walstep");

/// The binary under test: the one that `WALSTEP_BIN` names, or else this build's.
pub fn binary() -> PathBuf {
    std::path::absolute(std::env::var_os("WALSTEP_BIN").unwrap_or(BINARY.into())).unwrap()
}

/// A user of walstep: a folder that is both `HOME` and the working directory, and variables.
pub struct Rig {
    folder: Folder,
    env: BTreeMap<String, OsString>,
    runs: AtomicUsize,
}

impl Rig {
    /// With no setting at all.
    pub fn bare() -> Self {
        let folder = Folder::new().unwrap();
        let home = folder.path().to_owned();
        let rig = Self { folder, env: BTreeMap::new(), runs: AtomicUsize::new(0) };
        rig.with_env("PATH", "/usr/bin:/bin").with_env("HOME", home)
    }

    /// With `WALSTEP_SOURCE` set.
    pub fn new(source: &Db) -> Self {
        Self::bare().with_env("WALSTEP_SOURCE", source.url())
    }

    /// Creates `schema` in the source, and runs `walstep init` for `tables`.
    #[track_caller]
    pub fn follow(source: &Db, schema: &str, tables: &[&str]) -> Self {
        source.sql(schema);
        let rig = Self::new(source);
        let tables = tables.iter().flat_map(|table| ["--table", table]);
        rig.ok(&["init"].into_iter().chain(tables).collect::<Vec<_>>());
        rig
    }

    /// Follows the table `purchases` of [`SHOP`].
    #[track_caller]
    pub fn shop(source: &Db) -> Self {
        Self::follow(source, SHOP, &["purchases"])
    }

    pub fn with_env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.set_env(name, value);
        self
    }

    /// Puts this server's own client programs first on PATH, since an older pg_dump refuses it.
    pub fn with_programs_of(self, pg: &Pg) -> Self {
        let programs = pg.server.program("pg_dump").parent().unwrap().to_owned();
        self.with_env("PATH", format!("{}:/usr/bin:/bin", programs.display()))
    }

    pub fn set_env(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.insert(name.into(), value.as_ref().into());
    }

    pub fn unset_env(&mut self, name: &str) {
        self.env.remove(name);
    }

    /// A path in the rig's folder. To walstep, the relative `name` means the same.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// A file, such as `position`, in the default state folder of the slot `walstep`.
    pub fn state(&self, name: &str) -> PathBuf {
        self.path(".local/state/walstep/walstep").join(name)
    }

    /// The text of a file in the rig's folder; empty if there is none.
    pub fn read(&self, name: &str) -> String {
        read(&self.path(name))
    }

    /// The whole lines of a file that may be growing.
    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        whole_lines(&self.read(name))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    /// Runs walstep to its end, whatever its exit code.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Done {
        self.start(args).wait()
    }

    /// Runs walstep, and expects exit 0.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> Done {
        self.run(args).exits(0)
    }

    /// The events that `run --once --sink stdout` prints, given these further arguments.
    #[track_caller]
    pub fn drain(&self, args: &[&str]) -> Vec<Value> {
        self.ok(&[&["run", "--once", "--sink", "stdout"], args].concat()).events()
    }

    /// Starts walstep in the background.
    pub fn start(&self, args: &[&str]) -> Running {
        self.start_with(args, |_| {})
    }

    /// Starts walstep once `adjust` has had its say, on the environment or on stdout for example.
    pub fn start_with(&self, args: &[&str], adjust: impl FnOnce(&mut Command)) -> Running {
        self.start_program(binary(), args, adjust)
    }

    /// Starts walstep with a cap on all its data.
    pub fn start_capped(&self, megabytes: u32, args: &[&str]) -> Running {
        let script = format!("ulimit -d {} && exec \"$0\" \"$@\"", megabytes << 10);
        let binary = binary();
        let shell = ["-c", &script, binary.to_str().unwrap()];
        self.start_program("/bin/sh", &[&shell, args].concat(), |_| {})
    }

    /// Starts any program, such as `pgbench` or a shell, in the way that walstep is started.
    pub fn start_program(
        &self,
        program: impl AsRef<OsStr>,
        args: &[&str],
        adjust: impl FnOnce(&mut Command),
    ) -> Running {
        let number = self.runs.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] = ["out", "err"].map(|it| self.path(&format!(".run-{number}.{it}")));
        let name = Path::new(&program).file_name().unwrap().display();
        let title = format!("{name} {}", args.join(" "));
        let mut command = Command::new(&program);
        command.args(args).env_clear().envs(&self.env).current_dir(self.folder.path());
        command.stdin(Stdio::null());
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        adjust(&mut command);
        fs::write(stderr.with_extension("title"), &title).unwrap();
        let process = Process::spawn(&mut command, Signal::SIGKILL).unwrap();
        Running { process, title, stdout, stderr }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let runs = *self.runs.get_mut();
        // A `run` that finds the stream taken says nothing, and would crowd out the one that has it.
        let has_a_log = |number: &_| !self.read(&format!(".run-{number}.err")).is_empty();
        let latest = (0..runs).rev().filter(|_| std::thread::panicking()).filter(has_a_log).take(4);
        for number in Vec::from_iter(latest).into_iter().rev() {
            let title = self.read(&format!(".run-{number}.title"));
            show_on_failure(&title, || self.read(&format!(".run-{number}.err")));
        }
    }
}

/// A process in the background. Dropping it kills it.
pub struct Running {
    process: Process,
    title: String,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Running {
    /// Lets the process have `most` open files from now on. It can be raised again to 200.
    #[cfg(target_os = "linux")]
    pub fn limit_descriptors(&self, most: libc::rlim_t) {
        let pid = self.pid() as libc::pid_t;
        let limit = libc::rlimit { rlim_cur: most, rlim_max: 200 };
        // SAFETY: the new limit outlives the call, and the old one may be null.
        let result =
            unsafe { libc::prlimit(pid, libc::RLIMIT_NOFILE, &limit, std::ptr::null_mut()) };
        assert_eq!(result, 0);
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.exit_status().unwrap().is_none()
    }

    /// Its stderr so far.
    pub fn log(&self) -> String {
        read(&self.stderr)
    }

    /// Its stdout so far.
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    /// The whole lines on its stdout so far.
    pub fn events(&self) -> Vec<Value> {
        whole_lines(&self.stdout())
    }

    /// The reading end of a stdout that was started with `Stdio::piped()`.
    pub fn take_pipe(&mut self) -> ChildStdout {
        self.process.child.stdout.take().expect("stdout is piped")
    }

    /// Waits for a condition, and fails at once if the process ends without it.
    #[track_caller]
    pub fn wait_for(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        wait_for(what, || {
            let running = self.is_running();
            holds(self) || !running && panic!("`{}` ended before: {what}", self.title)
        });
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        self.wait_for(&format!("the log says {text:?}"), |it| it.log().contains(text));
    }

    /// Waits for at least `count` events on stdout, and gives all that are there.
    #[track_caller]
    pub fn wait_for_events(&mut self, count: usize) -> Vec<Value> {
        self.wait_for(&format!("{count} events"), |it| it.stdout().matches('\n').count() >= count);
        self.events()
    }

    /// To it, a write that would take any file past this size fails as on a full disk.
    #[cfg(target_os = "linux")]
    pub fn limit_file_size(&self, bytes: u64) {
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
        let pid = self.pid() as libc::pid_t;
        // SAFETY: the new limit outlives the call, and the old one may be null.
        let result =
            unsafe { libc::prlimit(pid, libc::RLIMIT_FSIZE, &limit, std::ptr::null_mut()) };
        assert_eq!(result, 0, "prlimit: {}", std::io::Error::last_os_error());
    }

    pub fn peak_megabytes(&self) -> f64 {
        super::peak_megabytes(self.pid())
    }

    /// Without the pages of its code, of which a debug build has tens of megabytes.
    pub fn peak_data_megabytes(&self) -> f64 {
        self.peak_megabytes() - super::code_megabytes(self.pid())
    }

    pub fn signal(&mut self, number: libc::c_int) {
        self.process.signal(Signal::try_from(number).unwrap()).unwrap();
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(mut self) -> Done {
        self.signal(libc::SIGKILL);
        self.wait()
    }

    /// Sends SIGTERM, and expects exit 0.
    #[track_caller]
    pub fn stop(mut self) -> Done {
        self.signal(libc::SIGTERM);
        self.wait().exits(0)
    }

    #[track_caller]
    pub fn wait(self) -> Done {
        self.wait_within(PATIENCE)
    }

    #[track_caller]
    pub fn wait_within(mut self, limit: Duration) -> Done {
        let Ok(status) = self.process.wait(limit) else {
            panic!("`{}` did not end within {limit:?}", self.title)
        };
        Done { code: status.code(), stdout: self.stdout(), stderr: self.log(), title: self.title }
    }
}

/// A process that has ended.
#[derive(Debug)]
pub struct Done {
    /// `None` if a signal killed it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    title: String,
}

impl Done {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        let Self { title, stdout, stderr, .. } = &self;
        assert_eq!(self.code, Some(code), "the exit of `{title}`:\n{stdout:.2000}{stderr:.4000}");
        self
    }

    /// Asserts that stderr contains each of `parts`.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        assert_mentions(&self.stderr, parts);
        self
    }

    /// Asserts that stdout contains each of `parts`.
    #[track_caller]
    pub fn prints(self, parts: &[&str]) -> Self {
        assert_mentions(&self.stdout, parts);
        self
    }

    /// Asserts that neither stream contains any of `secrets`.
    #[track_caller]
    pub fn hides(self, secrets: &[&str]) -> Self {
        for secret in secrets {
            let shown = self.stdout.contains(secret) || self.stderr.contains(secret);
            assert!(!shown, "`{}` shows {secret:?}:\n{}{}", self.title, self.stdout, self.stderr);
        }
        self
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        json_lines(&self.stdout)
    }
}

fn whole_lines(text: &str) -> Vec<Value> {
    json_lines(&text[..text.rfind('\n').unwrap_or(0)])
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
