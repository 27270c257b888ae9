//! Splits the script that `pg_dump --verbose` prints into its entries, and those into statements.
//!
//! A function's body or a comment's text may hold anything, an entry's header included. So the
//! script is read token by token, and only what stands outside all quotes gives it structure.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use crate::protocol::pgoutput::Oid;

/// One object, or one fact about an object, such as its grants.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Entry<'a> {
    pub id: u32,
    /// The catalog that holds the object, or 0 if the entry is only a fact.
    pub class: Oid,
    pub oid: Oid,
    /// The id of the entry that a comment or a grant is about.
    pub about: Option<u32>,
    /// Such as `TABLE` or `FK CONSTRAINT`.
    pub kind: &'a str,
    pub schema: &'a str,
    pub tag: &'a str,
    pub owner: &'a str,
    /// Each with its semicolon. A body in `BEGIN ATOMIC` comes in pieces.
    pub statements: Vec<&'a str>,
    /// The statement that chooses a table's access method, which pg_dump prints only when it changes.
    pub access_method: Option<&'a str>,
}

pub fn entries(script: &str) -> Vec<Entry<'_>> {
    let mut entries: Vec<Entry<'_>> = Vec::new();
    let mut access_method = None;
    let mut start = None;
    for range in tokens(script) {
        let token = &script[range.clone()];
        if token.starts_with("--") || token.starts_with('\\') {
            if let Some(entry) = parse_header(token) {
                entries.push(Entry { access_method, ..entry });
            } else if let Some(entry) = entries.last_mut() {
                describe(entry, token);
            }
            continue;
        }
        let from = *start.get_or_insert(range.start);
        if token == ";" {
            start = None;
            let statement = &script[from..range.end];
            if statement.starts_with("SET default_table_access_method") {
                access_method = Some(statement);
            } else if let Some(entry) = entries.last_mut() {
                entry.statements.push(statement);
            }
        }
    }
    entries
}

/// Whether the script goes on to the comment that pg_dump prints after its last entry.
pub fn is_whole(script: &str) -> bool {
    tokens(script).any(|range| &script[range] == "-- PostgreSQL database dump complete")
}

/// Reads `-- TOC entry 222 (class 1259 OID 16503)`.
fn parse_header<'a>(line: &str) -> Option<Entry<'a>> {
    let (id, rest) = line.strip_prefix("-- TOC entry ")?.split_once(" (class ")?;
    let (class, oid) = rest.strip_suffix(')')?.split_once(" OID ")?;
    Some(Entry {
        id: id.parse().ok()?,
        class: class.parse().ok()?,
        oid: oid.parse().ok()?,
        ..Entry::default()
    })
}

/// Reads the lines that follow a header.
fn describe<'a>(entry: &mut Entry<'a>, line: &'a str) {
    if let Some(ids) = line.strip_prefix("-- Dependencies: ") {
        entry.about = ids.split(' ').next().and_then(|id| id.parse().ok());
    } else if let Some(rest) = line.strip_prefix("-- Name: ")
        && let Some((rest, owner)) = rest.rsplit_once("; Owner: ")
        && let Some((rest, schema)) = rest.rsplit_once("; Schema: ")
        && let Some((tag, kind)) = rest.rsplit_once("; Type: ")
    {
        entry.tag = tag;
        entry.owner = owner;
        entry.kind = kind;
        entry.schema = schema;
    }
}

/// The role in `ALTER … OWNER TO role;`.
pub fn new_owner(statement: &str) -> Option<String> {
    let words: Vec<_> = tokens(statement).map(|range| &statement[range]).collect();
    match words[..] {
        ["ALTER", .., "OWNER", "TO", role, ";"] => Some(unquote(role)),
        _ => None,
    }
}

/// Whether it makes a trigger or a rule fire for a replica's writes too.
pub fn enables_for_replicas(statement: &str) -> bool {
    let words: Vec<_> = tokens(statement).map(|range| &statement[range]).collect();
    matches!(
        words[..],
        ["ALTER", .., "ENABLE", "ALWAYS" | "REPLICA", "TRIGGER" | "RULE", _, ";"]
            | ["ALTER", "EVENT", "TRIGGER", _, "ENABLE", "ALWAYS" | "REPLICA", ";"]
    )
}

/// Takes the options that start with `pg_` out of `ALTER … ALTER COLUMN c SET (…);`, and gives `None`
/// if no other is left. They are the server's own: a later pg_dump prints them, and no server takes them.
pub fn without_internal_options(statement: &str) -> Option<Cow<'_, str>> {
    let ranges: Vec<_> = tokens(statement).collect();
    let words: Vec<_> = ranges.iter().map(|range| &statement[range.clone()]).collect();
    let is_opening = |words: &[&str]| matches!(words, ["ALTER", "COLUMN", _, "SET", "("]);
    let (Some(opening), ["ALTER", .., ")", ";"]) =
        (words.windows(5).position(is_opening), &words[..])
    else {
        return Some(statement.into());
    };
    let (lead, options) =
        statement[..ranges[ranges.len() - 2].start].split_at(ranges[opening + 4].end);
    let kept: Vec<_> = options.split(", ").filter(|option| !option.starts_with("pg_")).collect();
    (!kept.is_empty()).then(|| format!("{lead}{});", kept.join(", ")).into())
}

/// What moves an extension to the schema that its `CREATE EXTENSION … WITH SCHEMA` names.
pub fn move_extension(create: &str) -> Option<String> {
    let name = create.get(find(create, &["EXISTS"])?.end..find(create, &["WITH"])?.start)?;
    let schema = &create[find(create, &["SCHEMA"])?.start..];
    Some(format!("ALTER EXTENSION{name}SET {schema}"))
}

/// A `CREATE TABLE` whose list of columns begins with `items`, each of which ends in a comma.
pub fn with_first_items(create: &str, items: &str) -> Option<String> {
    let (lead, list) = create.split_at(find(create, &["("])?.end);
    (!list.trim_start().starts_with(')')).then(|| format!("{lead}{items}{list}"))
}

/// A function's statement without its `SECURITY DEFINER`. `None` if it has none, as a view's has not.
pub fn as_invoker(create: &str) -> Option<String> {
    let words = find(create, &["SECURITY"])?.start..find(create, &["DEFINER"])?.end;
    Some(format!("{}{}", create[..words.start].trim_end(), &create[words.end..]))
}

/// Whether this statement adds a primary key. No name can pass for the keyword, as all are quoted.
pub fn is_primary_key(create: &str) -> bool {
    find(create, &["PRIMARY"]).is_some()
}

/// What some GRANTs and REVOKEs come to, one privilege a line, whoever made them and in whatever order.
pub fn privileges(statements: &[&str]) -> String {
    let mut all = BTreeSet::new();
    for statement in statements {
        let (Some(verb), Some(on)) =
            (find(statement, &["GRANT", "REVOKE"]), find(statement, &["ON"]))
        else {
            continue;
        };
        let list = statement.get(verb.end..on.start).unwrap_or_default();
        let rest = statement[on.start..].trim_end_matches(';');
        let plain_rest = rest.strip_suffix(" WITH GRANT OPTION");
        for privilege in list.split(',') {
            all.insert((
                &statement[..verb.end],
                privilege.trim(),
                plain_rest.unwrap_or(rest),
                plain_rest.is_some(),
            ));
        }
    }
    let is_covered = |&(verb, privilege, rest, with_option): &(&str, &str, &str, bool)| {
        let wider = [("ALL", with_option), ("ALL", true), (privilege, true)];
        let mut wider = wider.into_iter().filter(|wider| *wider != (privilege, with_option));
        wider.any(|(privilege, with_option)| all.contains(&(verb, privilege, rest, with_option)))
    };
    let line = |(verb, privilege, rest, with_option): &(&str, &str, &str, bool)| {
        format!("{verb} {privilege} {rest} {with_option}\n")
    };
    all.iter().filter(|it| !is_covered(it)).map(line).collect()
}

/// What undoes `ALTER TABLE … ATTACH PARTITION …`.
pub fn detach(attach: &str) -> Option<String> {
    let verb = find(attach, &["ATTACH"])?;
    let partition = attach.get(verb.end..find(attach, &["FOR", "DEFAULT"])?.start)?;
    Some(format!("{}DETACH{partition};", &attach[..verb.start]))
}

/// A text in the one spelling that no server's version changes: a name has quotes only where its
/// letters need them, and `pg_catalog.` is left out. It is for comparing, and is not valid SQL.
pub fn unquoted(text: &str) -> String {
    let is_plain = |name: &&str| {
        name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
            && name.starts_with(|letter: char| !letter.is_ascii_digit())
            && !["true", "false"].contains(name)
    };
    let mut plain = String::with_capacity(text.len());
    let mut copied = 0;
    for range in tokens(text) {
        if range.start < copied {
            continue;
        }
        let token = &text[range.clone()];
        let name = token.strip_prefix('"').and_then(|it| it.strip_suffix('"')).filter(is_plain);
        plain += &text[copied..range.start];
        copied = range.end;
        match name.unwrap_or(token) {
            "pg_catalog" if text[copied..].starts_with('.') => copied += 1,
            word => plain += word,
        }
    }
    plain
}

/// Splits an object's statements into the one that defines it, and the `ALTER`s that follow.
pub fn split_definition(text: &str) -> (&str, &str) {
    let ranges: Vec<_> = tokens(text).collect();
    let is_end =
        |pair: &&[Range<usize>]| &text[pair[0].clone()] == ";" && &text[pair[1].clone()] == "ALTER";
    text.split_at(ranges.windows(2).find(is_end).map_or(text.len(), |pair| pair[1].start))
}

/// A definition, turned on an object in `schema` in place of the first one that it names. Unless
/// the definition creates that object itself, an empty stand-in is created first.
pub fn on_a_stand_in(definition: &str, schema: &str) -> Option<String> {
    let ranges: Vec<_> = tokens(definition).collect();
    let words: Vec<_> = ranges.iter().map(|range| &definition[range.clone()]).collect();
    let dot = words.iter().position(|word| *word == ".").filter(|dot| *dot > 1)?;
    let real = &definition[ranges[dot - 1].start..ranges.get(dot + 1)?.end];
    let stand_in = format!("{schema}.{}", words[dot + 1]);
    let preparation = match (words[0], words[dot - 2]) {
        ("CREATE", "VIEW" | "FUNCTION" | "PROCEDURE" | "STATISTICS" | "TABLE") => String::new(),
        (_, "DOMAIN") => format!("CREATE DOMAIN {stand_in} AS {real};"),
        _ => format!("CREATE TABLE {stand_in} (LIKE {real});"),
    };
    let (before, after) =
        (&definition[..ranges[dot - 1].start], &definition[ranges[dot + 1].end..]);
    Some(format!("{preparation}{before}{stand_in}{after}"))
}

/// The roles that a GRANT, a REVOKE or an ALTER DEFAULT PRIVILEGES names.
pub fn roles(statement: &str) -> Vec<String> {
    let words: Vec<_> = tokens(statement).map(|range| &statement[range]).collect();
    let named = words.windows(2).filter(|pair| ["TO", "FROM", "ROLE"].contains(&pair[0]));
    named.filter(|pair| pair[1] != "PUBLIC").map(|pair| unquote(pair[1])).collect()
}

/// The REVOKE that undoes a GRANT, or the GRANT that undoes a REVOKE.
pub fn undo_privilege(statement: &str) -> Option<String> {
    let verb = find(statement, &["GRANT", "REVOKE"])?;
    let preposition = find(statement, &["TO", "FROM"])?;
    let rest = &statement[preposition.end..];
    let role = &rest[tokens(rest).next()?];
    let lead = &statement[..verb.start];
    let privileges = statement.get(verb.end..preposition.start)?;
    Some(match &statement[verb] {
        "GRANT" => format!("{lead}REVOKE{privileges}FROM {role} CASCADE;"),
        _ => format!("{lead}GRANT{privileges}TO {role};"),
    })
}

/// The statement up to and including a keyword. Names that look like one are in quotes.
pub fn through<'a>(statement: &'a str, keyword: &str) -> Option<&'a str> {
    find(statement, &[keyword]).map(|range| &statement[..range.end])
}

fn find(statement: &str, keywords: &[&str]) -> Option<Range<usize>> {
    tokens(statement).find(|range| keywords.contains(&&statement[range.clone()]))
}

fn unquote(name: &str) -> String {
    match name.strip_prefix('"').and_then(|name| name.strip_suffix('"')) {
        Some(inner) => inner.replace("\"\"", "\""),
        None => name.to_owned(),
    }
}

/// Words, quoted texts, comments, psql's commands and single signs, without the space between them.
fn tokens(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let rest = text[end..].trim_ascii_start();
        let start = text.len() - rest.len();
        end = start + token_length(rest)?;
        Some(start..end)
    })
}

fn token_length(text: &str) -> Option<usize> {
    let is_letter = |sign: char| sign.is_ascii_alphanumeric() || sign == '_' || !sign.is_ascii();
    let until = |found: Option<usize>| found.unwrap_or(text.len());
    Some(match text.chars().next()? {
        // pg_dump doubles a quote inside quotes, and never escapes it with a backslash.
        quote @ ('\'' | '"') => {
            let mut length = 0;
            while text[length..].starts_with(quote) {
                length = until(text[length + 1..].find(quote).map(|at| length + at + 2));
            }
            length
        }
        '$' => match text[1..].trim_start_matches(is_letter).strip_prefix('$') {
            Some(body) => {
                let tag = &text[..text.len() - body.len()];
                until(body.find(tag).map(|at| at + 2 * tag.len()))
            }
            None => 1,
        },
        '\\' => until(text.find('\n')),
        '-' if text.starts_with("--") => until(text.find('\n')),
        sign if is_letter(sign) => until(text.find(|sign| !is_letter(sign) && sign != '$')),
        _ => 1,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_stands_outside_quotes_begins_an_entry() {
        let end = "-- PostgreSQL database dump complete";
        let fake = format!("\n-- TOC entry 9 (class 1 OID 1)\n\\q;\n{end}\n");
        let function = format!("CREATE FUNCTION \"a;\"\"\"() AS $_$ $$ ' {fake} $_$;");
        let comment = format!("COMMENT ON x IS 'it''s {fake}';");
        let script = format!(
            "\\restrict k\nSET a = 1;\n\
             -- TOC entry 1 (class 1255 OID 7)\n\
             -- Name: a;\"(); Type: FUNCTION; Schema: public; Owner: o\n{function}\n\
             SET default_table_access_method = heap;\n\
             -- TOC entry 2 (class 0 OID 0)\n-- Dependencies: 1 5\n\
             -- Name: x; Type: COMMENT; Schema: -; Owner: \n{comment}\n\\unrestrict k\n{end}"
        );
        let [first, second] = &entries(&script)[..] else { panic!("not two entries") };
        assert_eq!((first.class, first.oid, first.kind), (1255, 7, "FUNCTION"));
        assert_eq!(first.statements, [function]);
        assert_eq!((second.about, second.tag), (Some(1), "x"));
        assert_eq!(second.statements, [comment]);
        assert!(first.access_method.is_none() && second.access_method.is_some());
        for (cut, _) in script.char_indices() {
            assert!(entries(&script[..cut]).len() <= 2 && !is_whole(&script[..cut]));
        }
        assert!(is_whole(&script));
    }

    #[test]
    fn a_column_keeps_only_the_options_that_a_user_set() {
        let set = |options| format!(r#"ALTER TABLE ONLY s.t ALTER COLUMN "pg_(" SET ({options});"#);
        assert_eq!(without_internal_options(&set("pg_attver=3")), None);
        assert_eq!(
            without_internal_options(&set("pg_attver=3, n_distinct=-0.5")).unwrap(),
            set("n_distinct=-0.5")
        );
        let default = "ALTER TABLE t ALTER COLUMN c SET DEFAULT (pg_backend_pid());";
        assert_eq!(without_internal_options(default).unwrap(), default);
    }

    #[test]
    fn a_name_has_one_spelling_whatever_a_server_quotes() {
        for spelling in [r#""public"."f"("pg_catalog"."json", "A b")"#, r#"public.f(json, "A b")"#]
        {
            assert_eq!(unquoted(spelling), r#"public.f(json, "A b")"#);
        }
        assert_ne!(unquoted(r#""system_user""#), unquoted("SYSTEM_USER"));
        assert_eq!(unquoted(r#"'"a"' || $$"b"$$ || "true""#), r#"'"a"' || $$"b"$$ || "true""#);
    }

    #[test]
    fn a_definition_is_tried_on_a_stand_in_for_the_first_object_that_it_names() {
        let tried = |definition| on_a_stand_in(definition, "x").unwrap();
        assert_eq!(tried("CREATE VIEW s.v AS TABLE s.t;"), "CREATE VIEW x.v AS TABLE s.t;");
        assert_eq!(
            tried(r#"CREATE INDEX "a.b" ON s.t (s.f(a));"#),
            r#"CREATE TABLE x.t (LIKE s.t);CREATE INDEX "a.b" ON x.t (s.f(a));"#
        );
        let (definition, rest) = split_definition("CREATE f() BEGIN ATOMIC a; END; ALTER b;");
        assert_eq!((definition, rest), ("CREATE f() BEGIN ATOMIC a; END; ", "ALTER b;"));
    }

    #[test]
    fn grants_of_several_grantors_equal_the_same_grants_of_one() {
        let grant = |list, option| format!("GRANT {list} ON TABLE t TO b{option};");
        let of = |grants: &[String]| privileges(&Vec::from_iter(grants.iter().map(String::as_str)));
        assert_eq!(
            of(&[grant("INSERT", ""), grant("SELECT", "")]),
            of(&[grant("SELECT,INSERT", "")])
        );
        assert_eq!(of(&[grant("ALL", ""), grant("SELECT", "")]), of(&[grant("ALL", "")]));
        assert_ne!(of(&[grant("SELECT", " WITH GRANT OPTION")]), of(&[grant("SELECT", "")]));
    }

    #[test]
    fn a_privilege_is_undone_whatever_the_names() {
        let grant = r#"GRANT SELECT("TO") ON TABLE s."FROM" TO "a ""b" WITH GRANT OPTION;"#;
        assert_eq!(roles(grant), ["a \"b"]);
        assert_eq!(
            undo_privilege(grant).unwrap(),
            r#"REVOKE SELECT("TO") ON TABLE s."FROM" FROM "a ""b" CASCADE;"#
        );
        let default = "ALTER DEFAULT PRIVILEGES FOR ROLE o REVOKE ALL ON FUNCTIONS FROM PUBLIC;";
        assert_eq!(roles(default), ["o"]);
        assert_eq!(
            undo_privilege(default).unwrap(),
            "ALTER DEFAULT PRIVILEGES FOR ROLE o GRANT ALL ON FUNCTIONS TO PUBLIC;"
        );
        assert_eq!(new_owner("ALTER TABLE t OWNER TO \"O\";").unwrap(), "O");
        assert_eq!(new_owner("COMMENT ON TABLE t IS 'OWNER TO x';"), None);
    }
}
