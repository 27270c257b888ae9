//! Whether a server's settings suit logical replication, each finding with its fix.

use crate::error::{Error, Result};
use crate::pg::client::{Client, field};
use crate::pg::quote;

pub struct Facts {
    wal_level: String,
    unlimited_wal: bool,
    synchronous_standbys: String,
    application_name: String,
    free_slots: i64,
    free_senders: i64,
    role: String,
    provider: Option<Provider>,
}

/// Those that have no superuser, and their own way to the same ends.
#[derive(Clone, Copy)]
enum Provider {
    Rds,
    CloudSql,
    Neon,
}

impl Facts {
    pub fn read(sql: &mut Client, application_name: &str) -> Result<Self> {
        let row = sql.row(include_str!("../../sql/server_settings.sql"), &[])?;
        let provider =
            field::<Vec<String>>(&row, "provider_roles")?.first().map(|role| match role.as_str() {
                "rds_superuser" => Provider::Rds,
                "cloudsqlsuperuser" => Provider::CloudSql,
                _ => Provider::Neon,
            });
        Ok(Facts {
            wal_level: field(&row, "wal_level")?,
            unlimited_wal: field(&row, "unlimited_wal")?,
            synchronous_standbys: field(&row, "synchronous_standbys")?,
            application_name: application_name.to_owned(),
            free_slots: field(&row, "free_slots")?,
            free_senders: field(&row, "free_senders")?,
            role: field(&row, "role")?,
            provider,
        })
    }

    pub fn check_wal_level(&self) -> Result<()> {
        let fix = match self.provider {
            None => "ALTER SYSTEM SET wal_level = logical; then restart the server",
            Some(Provider::Rds) => {
                "Set rds.logical_replication to 1 in the parameter group, then reboot the instance"
            }
            Some(Provider::CloudSql) => "Set the database flag cloudsql.logical_decoding to on",
            Some(Provider::Neon) => "Enable logical replication in the project's settings",
        };
        unless(
            self.wal_level == "logical",
            format!("wal_level is {}, and must be logical", self.wal_level),
            fix,
        )
    }

    pub fn check_wal_limit(&self) -> Result<()> {
        unless(
            !self.unlimited_wal,
            "max_slot_wal_keep_size is unlimited, so if walstep stops for long, WAL fills the server's disk",
            "Set what the disk can spare: ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; SELECT pg_reload_conf();",
        )
    }

    pub fn check_synchronous_standby(&self) -> Result<()> {
        let list = &self.synchronous_standbys;
        let mut names = list.split([',', '(', ')']).map(|name| name.trim().trim_matches('"'));
        unless(
            !names.any(|name| name == "*" || name.eq_ignore_ascii_case(&self.application_name)),
            format!(
                "synchronous_standby_names is '{list}', so walstep can become a synchronous standby, and commits would wait for its sink"
            ),
            "Name the real standbys: ALTER SYSTEM SET synchronous_standby_names = 'standby1'; SELECT pg_reload_conf();",
        )
    }

    /// A snapshot takes one more slot and one more sender for a moment.
    pub fn check_room(&self) -> Result<()> {
        unless(
            self.free_slots > 0 && self.free_senders > 0,
            format!(
                "{} replication slots and {} senders are free; init and snapshots need one of each",
                self.free_slots, self.free_senders
            ),
            "Drop an unused slot, or raise max_replication_slots and max_wal_senders with ALTER SYSTEM and restart",
        )
    }

    pub fn advise_on_login(&self, error: Error) -> Error {
        match (error.sqlstate(), self.provider) {
            ("42501", Some(Provider::Rds)) => {
                error.fix(format!("GRANT rds_replication TO {};", quote::identifier(&self.role)))
            }
            _ => error,
        }
    }
}

fn unless(fine: bool, cause: impl Into<String>, fix: &str) -> Result<()> {
    if fine { Ok(()) } else { Err(Error::fatal(cause).fix(fix)) }
}
