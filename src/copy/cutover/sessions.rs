//! Checks that the application's sessions will behave on the target as they do on the source: that
//! their roles have the same rights, that their settings mean the same, and that they may write.
//!
//! None of this belongs to a schema. A fault comes with the statement that ends it.

use std::collections::HashMap;

use serde::Deserialize;

use super::item::Item;
use crate::error::Result;
use crate::pg::client::{Client, field};
use crate::pg::quote::{identifier, literal};

/// The settings that change what a statement means or returns.
const MEANINGFUL: [&str; 17] = [
    "array_nulls",
    "bytea_output",
    "DateStyle",
    "default_text_search_config",
    "default_transaction_isolation",
    "extra_float_digits",
    "IntervalStyle",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "row_security",
    "search_path",
    "standard_conforming_strings",
    "TimeZone",
    "transform_null_equals",
    "xmlbinary",
    "xmloption",
];

/// As `sql/copy/cutover/roles.sql` gives it.
#[derive(Deserialize)]
struct Role {
    name: String,
    /// It owns or is granted something in this database, or is a member of a role that is.
    uses_database: bool,
    owns_database: bool,
    /// It is the database's owner, or inherits from the owner.
    has_owners_rights: bool,
    inherits: bool,
    is_walsteps: bool,
    is_superuser: bool,
    can_log_in: bool,
    bypasses_row_security: bool,
    member_of: Vec<String>,
    /// Each as `name=value`.
    settings: Vec<String>,
}

/// `target` must be a new connection, since a session keeps the defaults that it began with.
pub fn judge(source: &mut Client, target: &mut Client) -> Result<Item> {
    let mut faults = role_faults(source, target)?;
    faults.extend(setting_faults(source, target)?);
    let fences = read_only_defaults(source)?;
    let is_intended =
        |role: &Option<String>| role.is_some() && fences.iter().any(|(own, _)| own == role);
    for (_, fix) in read_only_defaults(target)?.into_iter().filter(|(role, _)| !is_intended(role)) {
        faults.push(format!("the target defaults to read-only. There, run: {fix}"));
    }
    let good = "the same roles and settings".into();
    Ok(Item::judge("sessions", faults, good, "the application would behave otherwise there"))
}

pub fn role_faults(source: &mut Client, target: &mut Client) -> Result<Vec<String>> {
    let (ours, database) = (roles(target)?, database_name(target)?);
    let ours: HashMap<_, _> = ours.iter().map(|role| (&role.name, role)).collect();
    let mut faults = Vec::new();
    for theirs in roles(source)?.iter().filter(|role| role.uses_database) {
        let name = &theirs.name;
        let Some(own) = ours.get(name) else {
            faults.push(format!(
                "the target has no role {name}. `pg_dumpall --roles-only` prints it with its password, \
                 or there, run: CREATE ROLE {};",
                identifier(name)
            ));
            continue;
        };
        let fixes = role_fixes(theirs, own, &database).join(" ");
        faults.extend(
            (!fixes.is_empty())
                .then(|| format!("the role {name} differs. In the target, run: {fixes}")),
        );
    }
    Ok(faults)
}

/// The statements that would give `ours` the rights and settings of `theirs`. A setting's value is
/// left out, since it may be a secret.
fn role_fixes(theirs: &Role, ours: &Role, database: &str) -> Vec<String> {
    let name = identifier(&theirs.name);
    let mut fixes = Vec::new();
    if theirs.can_log_in && !ours.can_log_in && !theirs.is_superuser {
        fixes.push(format!("ALTER ROLE {name} LOGIN;"));
    }
    if theirs.owns_database && !theirs.is_superuser && !ours.has_owners_rights {
        fixes.push(format!("ALTER DATABASE {database} OWNER TO {name};"));
    }
    // walstep's own role needs more rights than its namesake may have.
    if !(theirs.is_superuser || ours.is_superuser || ours.is_walsteps) {
        let attributes = [
            ("BYPASSRLS", theirs.bypasses_row_security, ours.bypasses_row_security),
            ("INHERIT", theirs.inherits, ours.inherits),
        ];
        for (attribute, wanted, _) in
            attributes.into_iter().filter(|(_, wanted, held)| wanted != held)
        {
            fixes.push(format!("ALTER ROLE {name} {}{attribute};", if wanted { "" } else { "NO" }));
        }
        let extra = ours.member_of.iter().filter(|group| !theirs.member_of.contains(group));
        fixes.extend(extra.map(|group| format!("REVOKE {} FROM {name};", identifier(group))));
        let extra = ours.settings.iter().filter(|setting| !theirs.settings.contains(setting));
        let extra = extra
            .filter_map(|setting| setting.split('=').next())
            .filter(|it| MEANINGFUL.contains(it));
        fixes.extend(extra.map(|setting| format!("ALTER ROLE {name} RESET {setting};")));
        let lacking = theirs.member_of.iter().filter(|group| !ours.member_of.contains(group));
        fixes.extend(lacking.map(|group| format!("GRANT {} TO {name};", identifier(group))));
    }
    let lacking = theirs.settings.iter().filter(|setting| !ours.settings.contains(setting));
    let settings = lacking.filter_map(|setting| setting.split('=').next());
    fixes.extend(settings.map(|setting| format!("ALTER ROLE {name} SET {setting} TO …;")));
    fixes
}

/// A setting as a new session gets it.
struct Setting {
    value: String,
    /// What is compared. `None` if walstep's own role or URL hides the server's value.
    effect: Option<String>,
}

fn settings(sql: &mut Client) -> Result<HashMap<String, Setting>> {
    let rows = with_defaults(sql, |sql| {
        let names = &&MEANINGFUL[..];
        sql.query(include_str!("../../../sql/copy/cutover/take_database_settings.sql"), &[names])?;
        sql.query(include_str!("../../../sql/copy/cutover/settings.sql"), &[names])
    })?;
    let setting = |row| {
        let effect = if field(row, "is_hidden")? { None } else { Some(field(row, "effect")?) };
        Ok((field(row, "name")?, Setting { value: field(row, "value")?, effect }))
    };
    rows.iter().map(setting).collect()
}

/// The database's own settings have been followed, so what is left comes from the servers' files.
fn setting_faults(source: &mut Client, target: &mut Client) -> Result<Vec<String>> {
    let (theirs, ours) = (settings(source)?, settings(target)?);
    let mut users = roles(source)?;
    users.retain(|role| role.uses_database && role.can_log_in);
    let is_set_by_all_users = |name: &str| {
        let sets_it =
            |role: &Role| role.settings.iter().any(|it| it.split('=').next() == Some(name));
        !users.is_empty() && users.iter().all(|role| role.is_walsteps || sets_it(role))
    };
    let database = database_name(target)?;
    let fault = |name: &&str| {
        let (Setting { value, effect }, own) = theirs.get(*name).zip(ours.get(*name))?;
        // A path is a list of names, and must not be quoted as one.
        let quoted = if *name == "search_path" && !value.is_empty() {
            value.clone()
        } else {
            literal(value)
        };
        let fix = format!("There, run: ALTER DATABASE {database} SET {name} TO {quoted};");
        match (effect, &own.effect) {
            // No session gets the server's value, and each role's settings are compared.
            (None, _) if is_set_by_all_users(name) => None,
            (None, _) => Some(format!(
                "walstep's own role or URL sets {name} at the source, which hides the application's \
                 value. Run `cutover` with a `--source` whose role and URL do not set it"
            )),
            (_, None) => {
                Some(format!("walstep's own role or URL hides the target's {name}. {fix}"))
            }
            (Some(effect), Some(own_effect)) if effect == own_effect => None,
            _ => Some(format!(
                "{name} is {value} at the source, and {} in the target. {fix}",
                own.value
            )),
        }
    };
    Ok(MEANINGFUL.iter().filter_map(fault).collect())
}

fn roles(sql: &mut Client) -> Result<Vec<Role>> {
    sql.json_rows(include_str!("../../../sql/copy/cutover/roles.sql"), &[])
}

/// In quotes.
fn database_name(sql: &mut Client) -> Result<String> {
    sql.value("SELECT current_database()::text", &[]).map(|name: String| identifier(&name))
}

/// Each with the role that it is for, if it is for one, and with the statement that ends it.
fn read_only_defaults(sql: &mut Client) -> Result<Vec<(Option<String>, String)>> {
    let query = include_str!("../../../sql/copy/cutover/read_only.sql");
    let rows = with_defaults(sql, |sql| sql.query(query, &[]))?;
    rows.iter().map(|row| Ok((field(row, "role")?, field(row, "fix")?))).collect()
}

/// Runs `work` under the settings that the session began with, in place of those that we pin.
fn with_defaults<T>(sql: &mut Client, work: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
    let names = MEANINGFUL.iter().chain(&["default_transaction_read_only"]);
    let unpin: String = names.map(|name| format!("SET LOCAL {name} TO DEFAULT;")).collect();
    sql.rolled_back(|sql| sql.execute(&unpin).and_then(|()| work(sql)))
}
