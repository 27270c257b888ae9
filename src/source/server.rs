//! Whether a server's settings suit logical replication, each finding with its fix.

use serde::Deserialize;

use crate::error::{Error, Result, SqlState};
use crate::pg::client::{Client, field};
use crate::pg::quote;

#[derive(Deserialize)]
pub struct Facts {
    wal_level: String,
    /// `None` before Postgres 19. On a standby, this is the primary's.
    effective_wal_level: Option<String>,
    is_standby: bool,
    unlimited_wal: bool,
    /// The most WAL that any slot of the cluster keeps, rounded up.
    gigabytes_kept: i64,
    synchronous_standbys: String,
    /// The connected physical standbys' names, quoted for `synchronous_standby_names`.
    standbys: Option<String>,
    /// Whether logical slots may run ahead of every standby.
    outruns_standbys: bool,
    application_name: String,
    /// For slots and for senders: the setting that limits them, how many are in use, and the limit.
    capacities: [(String, i64, i64); 2],
    role: String,
    provider: Option<Provider>,
}

/// The providers that have a setting of their own in place of `wal_level`. That setting tells us
/// which provider it is.
#[derive(Clone, Copy, Deserialize)]
enum Provider {
    Rds,
    CloudSql,
}

impl Facts {
    pub fn read(sql: &mut Client, application_name: &str) -> Result<Self> {
        let query = include_str!("../../sql/source/server_settings.sql");
        sql.json_rows(query, &[&application_name])?
            .pop()
            .ok_or_else(|| Error::fatal("a query gave no row"))
    }

    /// From Postgres 19 on, `replica` is enough, since the first logical slot on the primary raises
    /// `effective_wal_level`. A standby cannot raise that level itself.
    pub fn check_wal_level(&self) -> Result<()> {
        let least = match self.effective_wal_level.as_deref() {
            None => "logical",
            Some("logical") => return Ok(()),
            Some(level) if self.is_standby => {
                let cause = format!(
                    "this is a standby, and its primary's effective_wal_level is {level}, not logical"
                );
                return Err(Error::fatal(cause).fix(
                    "On the primary: ALTER SYSTEM SET wal_level = logical; then restart the primary",
                ));
            }
            Some(_) => "replica",
        };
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
            self.wal_level == least,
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

    /// Fails if a failover slot could outrun every standby, so that a promotion loses changes.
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
        let full = || self.capacities.iter().filter(|(_, used, most)| used >= most);
        let names: Vec<_> =
            full().map(|(setting, _, most)| format!("{setting} ({most})")).collect();
        let raise: String = full()
            .map(|(setting, used, _)| format!("ALTER SYSTEM SET {setting} = {}; ", used + 10))
            .collect();
        fail_unless(
            names.is_empty(),
            format!("no room is left in {}; init and snapshots need some", names.join(" or ")),
            &format!("Drop an unused slot, or: {raise}then restart the server"),
        )
    }

    pub fn advise_on_login(&self, error: Error) -> Error {
        let Some(Provider::Rds) = self.provider else { return error };
        let grant = format!("GRANT rds_replication TO {};", quote::identifier(&self.role));
        error.fix_if(SqlState::INSUFFICIENT_PRIVILEGE, grant)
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::Facts;

    #[test]
    fn replica_is_enough_only_where_a_slot_raises_the_level() {
        for (wal_level, effective, is_standby, refusal) in [
            ("logical", None, false, None),
            ("logical", None, true, None),
            ("replica", None, false, Some("wal_level is replica")),
            ("minimal", None, false, Some("wal_level is minimal")),
            // Postgres 19, before its first logical slot and after.
            ("replica", Some("replica"), false, None),
            ("replica", Some("logical"), false, None),
            ("logical", Some("logical"), false, None),
            ("minimal", Some("minimal"), false, Some("wal_level is minimal")),
            ("replica", Some("logical"), true, None),
            ("replica", Some("replica"), true, Some("On the primary")),
            ("logical", Some("replica"), true, Some("On the primary")),
        ] {
            let facts: Facts = from_value(json!({
                "wal_level": wal_level, "effective_wal_level": effective, "is_standby": is_standby,
                "unlimited_wal": false, "gigabytes_kept": 0, "synchronous_standbys": "",
                "outruns_standbys": false, "application_name": "", "role": "",
                "capacities": [["slots", 0, 1], ["senders", 0, 1]],
            }))
            .unwrap();
            match (facts.check_wal_level(), refusal) {
                (Ok(()), None) => {}
                (Err(error), Some(words)) if error.to_string().contains(words) => {}
                (outcome, _) => panic!("{wal_level}, {effective:?}, {is_standby}: {outcome:?}"),
            }
        }
    }
}
