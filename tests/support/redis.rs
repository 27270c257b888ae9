//! A real Redis server for one test.

use super::sandbox::{Program, Server};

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
}

impl Drop for Redis {
    fn drop(&mut self) {
        super::show_on_failure("Redis", || self.server.log());
    }
}
