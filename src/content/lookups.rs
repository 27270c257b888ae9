//! What a route's templates ask of the source: the functions of `--lookup`, and unchanged values.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::exclusions::Rules;
use crate::error::{Error, Kind, Result};
use crate::model::unchanged::{IncompleteRow, PresentValue};
use crate::runtime::{shutdown, units};
use crate::source::lookup::{self, Argument};
use crate::source::unchanged::UnchangedReader;
use crate::source::visibility;
use crate::template;

/// `--when`, a title and a message often make the same call, so its row is cached this long.
const CACHE_LIFETIME: Duration = Duration::from_secs(1);
/// The most bytes of arguments and rows in the cache.
const CACHE_SIZE: usize = 1 << 20;

pub struct Lookups {
    pub rules: Rules,
    pub sql_by_name: BTreeMap<String, String>,
    /// The route has `--rows`, so its rows have been completed as far as they may be.
    pub has_rows: bool,
    cache: Mutex<Cache>,
    unchanged: Mutex<UnchangedReader>,
}

/// The rows that recent calls gave for one transaction.
#[derive(Default)]
struct Cache {
    /// The transaction, which the source's queries are known to see.
    xid: Option<u32>,
    since: Option<Instant>,
    rows: HashMap<(String, Vec<Argument>), Option<String>>,
    size: usize,
}

pub struct LookupCall {
    pub setting: &'static str,
    pub name: &'static str,
    /// The number of arguments. `None` if they are spread from a list.
    pub arguments: Option<u16>,
}

impl Lookups {
    pub fn new(rules: Rules, sql_by_name: BTreeMap<String, String>) -> Self {
        Lookups {
            rules,
            sql_by_name,
            has_rows: false,
            cache: Mutex::default(),
            unchanged: Mutex::default(),
        }
    }

    /// See [`UnchangedReader::read`].
    pub fn read_rows(
        &self,
        rows: &[&IncompleteRow],
        indexes: &[usize],
        budget: usize,
    ) -> Result<Vec<Vec<PresentValue>>> {
        shutdown::check()?;
        let mut reader = self.unchanged.lock();
        let hidden = |oid| self.rules.hidden_numbers(oid);
        self.rules
            .queries
            .ask(|sql, source| reader.read(sql, source, rows, indexes, budget, hidden))
    }

    /// Refuses a query that the server refuses, and a call with the wrong number of arguments.
    pub fn check(&self, calls: &[LookupCall]) -> Result<()> {
        for (name, query) in &self.sql_by_name {
            let checked = self.rules.queries.ask(|sql, _| {
                lookup::check(sql, query).map_err(|error| match (error.kind(), error.advice()) {
                    (Kind::Fatal, Some(_)) => error.with_kind(Kind::Usage),
                    (Kind::Fatal, None) => error
                        .with_kind(Kind::Usage)
                        .fix("Give one query, as in SELECT name FROM products WHERE id = $1"),
                    _ => error,
                })
            });
            let takes = checked.map_err(|error| error.context(format!("--lookup {name}")))?;
            for LookupCall { setting, arguments, .. } in
                calls.iter().filter(|call| call.name == name)
            {
                if let Some(given) = arguments.filter(|given| usize::from(*given) != takes) {
                    let given = units::count(given.into(), "argument");
                    let cause = format!("{setting} gives {name} {given}, and it takes {takes}");
                    return Err(
                        Error::usage(cause).fix("Pass one argument for each of $1, $2 and so on")
                    );
                }
            }
        }
        Ok(())
    }
}

impl template::Lookups for Lookups {
    fn has(&self, name: &str) -> bool {
        self.sql_by_name.contains_key(name)
    }

    fn call(
        &self,
        name: &str,
        arguments: Vec<Argument>,
        xid: Option<u32>,
    ) -> Result<Option<String>> {
        shutdown::check()?;
        let cache = &mut *self.cache.lock();
        let is_stale = cache.since.is_none_or(|since| since.elapsed() > CACHE_LIFETIME);
        let xid_to_await = xid.filter(|_| xid != cache.xid);
        if xid != cache.xid || is_stale || cache.size > CACHE_SIZE {
            *cache = Cache { xid: cache.xid, since: Some(Instant::now()), ..Cache::default() };
        }
        let call = (name.to_owned(), arguments);
        if let Some(row) = cache.rows.get(&call) {
            return Ok(row.clone());
        }
        let query = self.sql_by_name.get(name).map_or("", String::as_str);
        let row = self.rules.queries.ask(|sql, source| {
            xid_to_await.map_or(Ok(()), |xid| visibility::wait_for_commit(sql, source, xid))?;
            cache.xid = xid;
            lookup::run(sql, query, &call.1)
        });
        let row = row.map_err(|error| error.context(format!("--lookup {name}")))?;
        cache.size += call.1.iter().map(size).sum::<usize>() + row.as_ref().map_or(0, String::len);
        cache.rows.insert(call, row.clone());
        Ok(row)
    }

    fn read_unchanged(&self, row: &IncompleteRow, indexes: &[usize]) -> Result<Vec<PresentValue>> {
        if self.has_rows {
            return Ok(vec![PresentValue::Unknown("--rows could not read it"); indexes.len()]);
        }
        Ok(self.read_rows(&[row], indexes, 0)?.pop().unwrap_or_default())
    }
}

fn size(argument: &Argument) -> usize {
    match argument {
        Argument::Null => 0,
        Argument::Text(text) | Argument::Json(text) => text.len(),
    }
}
