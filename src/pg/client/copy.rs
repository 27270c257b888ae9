//! `COPY` in and out. The watchdog bounds the time without progress, and not the whole COPY.

use std::io::{BufRead, Write};

use postgres::{CancelToken, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{ByteWriter, Client};
use crate::error::Result;
use crate::pg::failure;
use crate::runtime::watchdog::{self, GRACE};

impl Client {
    /// Runs `COPY table FROM STDIN` on the lines that `produce` writes. Gives the number of rows.
    pub fn copy_in(
        &mut self,
        table: &str,
        produce: impl FnOnce(ByteWriter<'_>) -> Result<()>,
    ) -> Result<u64> {
        self.run_copy_in(&format!("COPY {table} FROM STDIN{}", self.copy_options()), produce)
    }

    pub fn copy_in_binary(
        &mut self,
        table: &str,
        produce: impl FnOnce(ByteWriter<'_>) -> Result<()>,
    ) -> Result<u64> {
        self.run_copy_in(&format!("COPY {table} FROM STDIN (FORMAT binary)"), produce)
    }

    fn run_copy_in(
        &mut self,
        sql: &str,
        produce: impl FnOnce(ByteWriter<'_>) -> Result<()>,
    ) -> Result<u64> {
        if self.needs_transaction() {
            self.begin()?;
            let count = self.run_copy_in(sql, produce)?;
            return self.commit().map(|()| count);
        }
        self.send_pending()?;
        let watch = self.watch();
        let mut writer =
            self.inner()?.copy_in(sql).map_err(|error| failure::from_client(&error))?;
        // The writer buffers all that it is given, so a large value is written in pieces.
        produce(&mut |bytes| {
            bytes.chunks(64 << 10).try_for_each(|piece| {
                watch.progress();
                writer.write_all(piece).map_err(|error| failure::from_socket(&error))
            })
        })?;
        writer.finish().map_err(|error| failure::from_client(&error))
    }

    /// Gives each line of `COPY (query) TO STDOUT` to `consume`, which runs with no time limit.
    pub fn copy_out(&mut self, query: &str, consume: ByteWriter<'_>) -> Result<()> {
        if self.needs_transaction() {
            return self.transaction(|sql| sql.copy_out(query, consume));
        }
        self.send_pending()?;
        let sql = format!("COPY ({query}) TO STDOUT{}", self.copy_options());
        let what = self.what;
        let limit = self.limit + GRACE;
        let cancel = self.inner()?.cancel_token();
        let tls = self.tls.clone();
        let watch = self.watch();
        let mut reader =
            self.inner()?.copy_out(&sql).map_err(|error| failure::from_client(&error))?;
        drop(watch);
        loop {
            let watch = watchdog::watch(what, limit);
            // The server sends one row in each message, and the reader gives one message at a time.
            let line = reader.fill_buf().map_err(|error| failure::from_socket(&error))?;
            drop(watch);
            let length = line.len();
            if length == 0 {
                return Ok(());
            }
            if let Err(error) = consume(line) {
                // Without a cancel, the crate would read the rest of the table before it closes.
                cancel_query(cancel, tls);
                return Err(error);
            }
            reader.consume(length);
        }
    }

    fn copy_options(&self) -> &'static str {
        if self.sql_ascii { " (ENCODING 'SQL_ASCII')" } else { "" }
    }
}

fn cancel_query(token: CancelToken, tls: Option<MakeRustlsConnect>) {
    let _ = watchdog::abandon_after(GRACE, move || {
        watchdog::catch_shortage(|| match tls {
            Some(tls) => token.cancel_query(tls),
            None => token.cancel_query(NoTls),
        })
    });
}
