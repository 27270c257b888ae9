//! pg_cron's jobs are rows of `cron.job`, so they travel like any data. The target's scheduler starts
//! them once it reads that table again: after a restart, or when told to.

use crate::error::{Error, Result};
use crate::pg::client::Client;

/// An update that changes nothing, but fires the trigger by which the scheduler learns of the jobs.
pub const WAKE_SCHEDULER: &str =
    "SET LOCAL session_replication_role TO DEFAULT; UPDATE cron.job SET active = active;";

/// How many jobs are active in this database, as far as this role can see.
pub fn count(sql: &mut Client) -> Result<i64> {
    const IS_READABLE: &str = "SELECT count(*) > 0 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
        WHERE (nspname, relname) = ('cron', 'job') \
          AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')";
    if !sql.value(IS_READABLE, &[])? {
        return Ok(0);
    }
    sql.rolled_back(|sql| {
        sql.execute("SET LOCAL row_security = on")?;
        sql.value("SELECT count(*) FROM cron.job WHERE active", &[])
    })
}

/// For a mirror: fails if the source's jobs could run on the target before the cutover.
pub fn check_held_back(source: &mut Client, target: &mut Client) -> Result<Result<()>> {
    if count(source)? == 0 || is_paused(target)? {
        return Ok(Ok(()));
    }
    Ok(Err(Error::fatal(
        "the source has pg_cron jobs, which the mirror would run too after a restart",
    )
    .fix(
        "Until the cutover, keep them from that. With pg_cron 1.6 or later, in the target: \
         ALTER SYSTEM SET cron.launch_active_jobs = off; SELECT pg_reload_conf();",
    )))
}

/// What a person must know of the jobs after a cutover.
pub fn note(target: &mut Client) -> Result<Option<String>> {
    let jobs = crate::runtime::units::count(count(target)?.unsigned_abs(), "pg_cron job");
    let start = if is_paused(target)? {
        " To start them: ALTER SYSTEM RESET cron.launch_active_jobs; SELECT pg_reload_conf();"
    } else {
        ""
    };
    Ok((count(target)? > 0).then(|| {
        format!(
            "cron.job has {jobs} of the source's. Unschedule them at the source, and check their \
             nodename, nodeport and database in the target.{start}"
        )
    }))
}

fn is_paused(target: &mut Client) -> Result<bool> {
    target.value(
        "SELECT current_setting('cron.launch_active_jobs', true) IS NOT DISTINCT FROM 'off'",
        &[],
    )
}
