//! A throwaway ntfy server. It keeps its messages across a restart, and limits no one's rate.

use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::folder::Folder;
use super::port::{free_port, until_port_is_ours};
use super::process::{Process, bare};
use super::programs::find_ntfy;

pub struct Ntfy {
    /// Declared first, so that the server stops before its folder is removed. `None` while stopped.
    pub process: Option<Process>,
    folder: Folder,
    program: PathBuf,
    pub port: u16,
}

impl Ntfy {
    /// Starts with settings of `server.yml`, each a name and a YAML value. A relative path in them
    /// lies in the server's own folder.
    pub fn start_with(settings: &[(&str, &str)]) -> io::Result<Self> {
        let mut server =
            Self { process: None, program: find_ntfy()?, folder: Folder::new()?, port: 0 };
        let mut config = std::collections::BTreeMap::from([
            ("cache-file", "cache.db"),
            ("visitor-request-limit-exempt-hosts", "127.0.0.1"),
            // Some versions of ntfy limit the rate of reads even for an exempt host.
            ("visitor-request-limit-burst", "1000000"),
        ]);
        config.extend(settings.iter().copied());
        let lines = config.iter().map(|(name, value)| format!("{name}: {value}\n"));
        std::fs::write(server.folder.join("server.yml"), lines.collect::<String>())?;
        until_port_is_ours(|| {
            server.port = free_port()?;
            server.launch()
        })?;
        Ok(server)
    }

    /// The address of a topic, for a browser or the app.
    pub fn url(&self, topic: &str) -> String {
        format!("http://127.0.0.1:{}/{topic}", self.port)
    }

    /// The value of `--sink` for a topic.
    pub fn sink(&self, topic: &str) -> String {
        format!("ntfy+{}", self.url(topic))
    }

    /// The messages of a topic, oldest first.
    pub fn read(&self, topic: &str) -> io::Result<Vec<Value>> {
        let lines = self.get(&format!("{topic}/json?poll=1&since=all"), Duration::from_secs(30))?;
        lines.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
    }

    /// An administrative command, such as `user` or `token`, on this server's files.
    pub fn command(&self, name: &str) -> Command {
        let mut command = bare(&self.program);
        command.current_dir(self.folder.path()).args([name, "--config", "server.yml"]);
        command
    }

    /// Starts the stopped server on its port.
    pub fn launch(&mut self) -> io::Result<()> {
        let mut serve = self.command("serve");
        serve.arg(format!("--listen-http=127.0.0.1:{}", self.port));
        let ready = |_| self.get("v1/health", Duration::from_secs(2)).is_ok();
        let log = self.folder.join("log");
        self.process = Some(Process::serve(&mut serve, Signal::SIGKILL, &log, ready)?);
        Ok(())
    }

    fn get(&self, path: &str, limit: Duration) -> io::Result<String> {
        let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(limit));
        let reply = config.build().new_agent().get(self.url(path)).call();
        let body = reply.map_err(ureq::Error::into_io)?.into_body();
        body.into_with_config().limit(1 << 30).read_to_string().map_err(ureq::Error::into_io)
    }
}
