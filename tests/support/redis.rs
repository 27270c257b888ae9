//! A real Redis server for one test.

use redis::{Connection, FromRedisValue};
use serde_json::Value;
use walstep::runtime::watchdog;

use super::PATIENCE;
use super::{Program, Server};

const PROGRAM: Program =
    Program { name: "redis-server", arguments: &[], ready: "eady to accept connections" };

/// By default it saves nothing, so a restart empties it.
pub struct Redis {
    pub server: Server,
}

impl Redis {
    /// `None` if the calling test is left out.
    pub fn start() -> Option<Self> {
        Self::with("")
    }

    /// With these lines in `redis.conf`.
    pub fn with(lines: &str) -> Option<Self> {
        let config = |port| format!("bind 127.0.0.1\nport {port}\nsave \"\"\n{lines}\n");
        super::server(PROGRAM, |_, port| Ok(config(port))).map(|server| Self { server })
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.server.port())
    }

    pub fn connect(&self) -> Connection {
        let connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection
    }

    /// Runs a command, whose words are split at spaces, on a connection of its own.
    #[track_caller]
    pub fn ask<T: FromRedisValue + Send + 'static>(&self, command: &str) -> T {
        let words: Vec<_> = command.split(' ').collect();
        let mut request = redis::cmd(words[0]);
        request.arg(&words[1..]);
        // A read with a timeout fails if this process is paused, so a thread keeps the time instead.
        let mut connection = self.connect();
        connection.set_read_timeout(None).unwrap();
        match watchdog::abandon_after(PATIENCE, move || Ok(request.query(&mut connection))) {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) => panic!("{command}: {error}"),
            Err(error) => panic!("{command}: {error}"),
        }
    }

    #[track_caller]
    pub fn run(&self, command: &str) {
        self.ask::<()>(command);
    }

    pub fn length(&self, stream: &str) -> u64 {
        self.ask(&format!("XLEN {stream}"))
    }

    /// Each entry of a stream, as an object of its fields, which all hold JSON.
    pub fn entries(&self, stream: &str) -> Vec<Value> {
        let entries: Vec<(String, Vec<String>)> = self.ask(&format!("XRANGE {stream} - +"));
        let field = |pair: &[String]| (pair[0].clone(), pair[1].parse::<Value>().unwrap());
        entries.iter().map(|(_, fields)| fields.chunks(2).map(field).collect()).collect()
    }

    pub fn events(&self, stream: &str) -> Vec<Value> {
        self.entries(stream).into_iter().map(|mut entry| entry["event"].take()).collect()
    }

    /// Puts a file in the server's folder, for it to read.
    pub fn write(&self, name: &str, content: &str) {
        use std::os::unix::fs::PermissionsExt;
        let path = self.server.folder().join(name);
        std::fs::write(&path, content).unwrap();
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o644)).unwrap();
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        super::show_on_failure("Redis", || self.server.log());
    }
}
