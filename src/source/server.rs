//! Whether a server's settings suit logical replication, each finding with its fix.

use crate::error::{Error, Result, SqlState};
use crate::pg::client::{Client, field};
use crate::pg::quote;

pub struct Facts {
    wal_level: String,
    unlimited_wal: bool,
    /// The most WAL that any slot of the cluster keeps, rounded up.
    gigabytes_kept: i64,
    synchronous_standbys: String,
    /// The connected physical standbys' names, quoted for `synchronous_standby_names`.
    standbys: Option<String>,
    /// Whether logical slots may run ahead of every standby.
    outruns_standbys: bool,
    application_name: String,
    slots: Capacity,
    senders: Capacity,
    role: String,
    provider: Option<Provider>,
}

struct Capacity {
    setting: &'static str,
    used: i64,
    most: i64,
}

/// The providers that have a setting of their own in place of `wal_level`. That setting tells us
/// which provider it is.
#[derive(Clone, Copy)]
enum Provider {
    Rds,
    CloudSql,
}

impl Facts {
    pub fn read(sql: &mut Client, application_name: &str) -> Result<Self> {
        let row = sql.row(include_str!("../../sql/source/server_settings.sql"), &[])?;
        let capacity = |setting, used| -> Result<Capacity> {
            Ok(Capacity { setting, used: field(&row, used)?, most: field(&row, setting)? })
        };
        let rds: bool = field(&row, "rds")?;
        let cloud_sql: bool = field(&row, "cloud_sql")?;
        Ok(Facts {
            wal_level: field(&row, "wal_level")?,
            unlimited_wal: field(&row, "unlimited_wal")?,
            gigabytes_kept: field(&row, "gigabytes_kept")?,
            synchronous_standbys: field(&row, "synchronous_standbys")?,
            standbys: field(&row, "standbys")?,
            outruns_standbys: field(&row, "outruns_standbys")?,
            application_name: application_name.to_owned(),
            slots: capacity("max_replication_slots", "slots")?,
            senders: capacity("max_wal_senders", "senders")?,
            role: field(&row, "role")?,
            provider: rds.then_some(Provider::Rds).or(cloud_sql.then_some(Provider::CloudSql)),
        })
    }

    pub fn check_wal_level(&self) -> Result<()> {
        let fix = match self.provider {
            None => {
                "ALTER SYSTEM SET wal_level = logical; then restart the server. On a managed \
                 server, turn on logical replication in its console"
            }
            Some(Provider::Rds) => {
                "Set rds.logical_replication to 1 in the parameter group, then restart the server"
            }
            Some(Provider::CloudSql) => "Set the database flag cloudsql.logical_decoding to on",
        };
        fail_unless(
            self.wal_level == "logical",
            format!("wal_level is {}, and must be logical", self.wal_level),
            fix,
        )
    }

    /// The limit holds for every slot, so the fix leaves room for the slot that is furthest behind.
    pub fn check_wal_limit(&self) -> Result<()> {
        let gigabytes = (2 * self.gigabytes_kept).max(10);
        fail_unless(
            !self.unlimited_wal,
            "max_slot_wal_keep_size is unlimited, so if walstep stops for long, WAL fills the \
             server's disk",
            &format!(
                "Set what the disk can spare, as any slot that needs more is then lost: ALTER \
                 SYSTEM SET max_slot_wal_keep_size = '{gigabytes}GB'; SELECT pg_reload_conf();"
            ),
        )
    }

    /// Fails if walstep could become a synchronous standby. The fix names only standbys that exist,
    /// since commits would wait forever for any other.
    pub fn check_synchronous_standby(&self) -> Result<()> {
        let list = &self.synchronous_standbys;
        let names = || list.split([',', '(', ')']).map(|name| name.trim().trim_matches('"'));
        let set = |list: &str| {
            let list = quote::literal(list);
            format!("ALTER SYSTEM SET synchronous_standby_names = {list}; SELECT pg_reload_conf();")
        };
        let fix = if names().any(|name| name == "*") {
            match &self.standbys {
                Some(standbys) => {
                    let named = list.replace("\"*\"", "*").replace('*', standbys);
                    format!("Name the real standbys: {}", set(&named))
                }
                None => format!("No standby is connected. If none should be: {}", set("")),
            }
        } else if names().any(|name| name.eq_ignore_ascii_case(&self.application_name)) {
            "Give walstep another name, with application_name in --source".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::fatal(format!(
            "synchronous_standby_names is '{list}', so walstep can become a synchronous \
             standby, and commits would wait for its sink"
        ))
        .fix(fix))
    }

    /// Fails if a failover slot could get ahead of every standby.
    pub fn check_standbys_keep_up(&self) -> Result<()> {
        fail_unless(
            !self.outruns_standbys,
            "synchronized_standby_slots is empty, so walstep can get ahead of the standby, and \
             a promotion then ends in a gap",
            "Set synchronized_standby_slots to the name of the standby's physical slot, and reload \
             the server",
        )
    }

    /// Fails if no slot or no sender is free, since a snapshot takes one of each for a moment.
    pub fn check_room(&self) -> Result<()> {
        let full = || [&self.slots, &self.senders].into_iter().filter(|it| it.used >= it.most);
        let names: Vec<_> = full().map(|it| format!("{} ({})", it.setting, it.most)).collect();
        let raise: String = full()
            .map(|it| format!("ALTER SYSTEM SET {} = {}; ", it.setting, it.used + 10))
            .collect();
        fail_unless(
            names.is_empty(),
            format!("no room is left in {}; init and snapshots need some", names.join(" or ")),
            &format!("Drop an unused slot, or: {raise}then restart the server"),
        )
    }

    pub fn advise_on_login(&self, error: Error) -> Error {
        match (error.sqlstate(), self.provider) {
            (Some(&SqlState::INSUFFICIENT_PRIVILEGE), Some(Provider::Rds)) => {
                error.fix(format!("GRANT rds_replication TO {};", quote::identifier(&self.role)))
            }
            _ => error,
        }
    }
}

/// The cluster's system identifier and the database's name, which are the same at every address.
pub fn database(sql: &mut Client) -> Result<(u64, String)> {
    let query = "SELECT system_identifier, current_database()::text FROM pg_control_system()";
    let row = sql.row(query, &[])?;
    Ok((field::<i64>(&row, "system_identifier")?.cast_unsigned(), field(&row, "current_database")?))
}

fn fail_unless(fine: bool, cause: impl Into<String>, fix: &str) -> Result<()> {
    if fine { Ok(()) } else { Err(Error::fatal(cause).fix(fix)) }
}
