//! Seeded values of every built-in type, in tables that can be published.
//!
//! A pattern is Postgres's input syntax, with a part to be generated between backticks: a range
//! of integers, or a word that [`generate`] knows.

use super::{Db, Rng};

/// Each changes how Postgres prints or reads some value.
pub const ODD_SETTINGS: [(&str, &str); 10] = [
    ("datestyle", "SQL, DMY"),
    ("timezone", "Asia/Kathmandu"),
    ("intervalstyle", "sql_standard"),
    ("extra_float_digits", "-3"),
    ("bytea_output", "escape"),
    ("client_encoding", "LATIN1"),
    ("standard_conforming_strings", "off"),
    ("array_nulls", "off"),
    ("xmloption", "document"),
    ("quote_all_identifiers", "on"),
];

/// Undoes [`ODD_SETTINGS`] in a session.
pub const USUAL_SETTINGS: &str = "SET datestyle = 'ISO, MDY'; SET timezone = 'UTC';
    SET intervalstyle = postgres; SET extra_float_digits = 1; SET bytea_output = hex;
    SET standard_conforming_strings = on; SET array_nulls = on; SET xmloption = content;
    SET quote_all_identifiers = off";

const TYPES: &[(&str, &[&str])] = &[
    ("bool", &["t", "f"]),
    ("int2", &["-32768", "`-32768..32767`"]),
    ("int4", &["-2147483648", "`int`"]),
    ("int8", &["-9223372036854775808", "9223372036854775807", "`int``1..999999999`"]),
    ("float4", &["NaN", "Infinity", "-Infinity", "-0", "1e-45", "`int`.`digits`e`-30..20`"]),
    ("float8", &["NaN", "-Infinity", "-0", "5e-324", "1.7976931348623157e308", "`float`"]),
    ("numeric", &["NaN", "Infinity", "-Infinity", "0.000", "1e400", "-`digits`.`digits`"]),
    ("numeric(10,2)", &["19.9", "`-9999..9999`.`digits`"]),
    ("money", &["-92233720368547758.08", "`int`.`10..99`"]),
    ("text", &["", "NULL", "\\.", "\\N", "true", "12", "`text`", "`text``text`"]),
    ("varchar(200)", &["", "trailing ", "`text`"]),
    ("char(60)", &["", "`text`"]),
    ("name", &["", "`word`", "a \"name\""]),
    ("\"char\"", &["", "\"", "\\", "`0..9`"]),
    ("refcursor", &["`text`"]),
    ("bytea", &["", "\\x00ff5c22", "\\x`hex``hex``hex`"]),
    ("bit(5)", &["`0..1``0..1``0..1``0..1``0..1`"]),
    ("varbit", &["", "0`0..1``0..1`"]),
    ("uuid", &["`hex``hex``hex``hex``hex``hex``hex``hex`"]),
    ("date", &["infinity", "-infinity", "5874897-12-31", "`date`", "`date` BC"]),
    ("time", &["24:00", "00:00", "`time`"]),
    ("timetz", &["24:00-15:59", "12:00+05:45:30", "`time`+`0..15`"]),
    ("timestamp", &["infinity", "294276-12-31 23:59:59.999999", "`date` `time` BC", "`moment`"]),
    ("timestamptz", &["-infinity", "12345-01-01 00:00+00", "`date` `time`+03 BC", "`moment`-08"]),
    ("interval", &["0", "-1 day +02:00", "-1 day -02:00", "`-99..99` mon `-99..99` day `time`"]),
    ("json", &["null", "\"\"", " {\r\n\t\"a\" : 1,\n\"a\": \"\\u00e9\\n \\\\\" }\n", "`json`"]),
    ("jsonb", &["null", "1.10", "[]", "`json`", "`json`"]),
    ("jsonpath", &["strict $.a[`0..9` to last] ? (@ like_regex \"^\\\\d\")"]),
    ("xml", &["", "text and <a/><b/>", "<a b=\"`word`\">\n`int` &amp;</a>"]),
    ("inet", &["::ffff:1.2.3.4", "10.`0..255`.0.1/`8..32`"]),
    ("cidr", &["2001:db8::/32", "10.`0..255`.0.0/16"]),
    ("macaddr", &["`hex`.`hex`.`hex`"]),
    ("macaddr8", &["`hex`.`hex`.`hex`.`hex`"]),
    ("point", &["(NaN,Infinity)", "(`float`,`float`)"]),
    ("line", &["{`1..99`,`int`,`float`}"]),
    ("lseg", &["[`point`,`point`]"]),
    ("box", &["`point`,`point`"]),
    ("path", &["[`point`,`point`]", "(`point`,`point`,`point`)"]),
    ("polygon", &["(`point`,`point`,`point`)"]),
    ("circle", &["<`point`,`0..99`.`digits`>"]),
    ("tsvector", &["", "'it''s':1A `word`:`2..99`"]),
    ("tsquery", &["!`word` & ('a b' <2> c:*)"]),
    ("int4range", &["empty", "(,)", "(`-99..0`,`1..99`]"]),
    ("int8range", &["[`int`,)"]),
    ("numrange", &["(-`digits`.50,1.`digits`]"]),
    ("daterange", &["[`date` BC,infinity)"]),
    ("tsrange", &["[`moment`,)"]),
    ("tstzrange", &["(,`moment`+02]"]),
    ("int4multirange", &["{}", "{[`-9..0`,1),[5,`6..99`]}"]),
    ("int8multirange", &["{[`int`,)}"]),
    ("nummultirange", &["{(,-1.50),[0,`digits`]}"]),
    ("datemultirange", &["{[`date`,)}"]),
    ("tsmultirange", &["{[`moment`,)}"]),
    ("tstzmultirange", &["{(,`moment`+02]}"]),
    ("oid", &["4294967295", "`0..99999`"]),
    ("xid", &["`0..99999`"]),
    ("xid8", &["`1..999999999``1..999999999`"]),
    ("cid", &["`0..99999`"]),
    ("tid", &["(`0..99999`,`1..99`)"]),
    ("pg_lsn", &["`hex`/`hex`"]),
    ("pg_snapshot", &["10:`20..99`:10,14"]),
    ("txid_snapshot", &["10:`20..99`:"]),
    ("int2vector", &["", "`-99..99`", "1 `0..99` 3"]),
    ("oidvector", &["", "23 `0..99999`"]),
    ("aclitem", &["=r/postgres", "postgres=a*w/postgres"]),
    ("regclass", &["pg_class", "information_schema.tables"]),
    ("regcollation", &["\"C\""]),
    ("regconfig", &["english"]),
    ("regdictionary", &["simple"]),
    ("regnamespace", &["public"]),
    ("regoper", &["||/"]),
    ("regoperator", &["+(int4,int4)"]),
    ("regproc", &["now"]),
    ("regprocedure", &["abs(int4)"]),
    ("regrole", &["postgres"]),
    ("regtype", &["int4", "timestamptz[]"]),
    ("mood", &["1", "t", "so, \"so\"", "NULL"]),
];

/// The types that this server has. Each has a table, named by its place here: `v0`, `v1`…
pub struct Samples(Vec<(&'static str, &'static [&'static str])>);

impl Samples {
    pub fn for_server(db: &Db) -> Self {
        let has_xml = db.session().try_rows("SELECT '<a/>'::xml").is_ok();
        Self(TYPES.iter().copied().filter(|(name, _)| has_xml || *name != "xml").collect())
    }

    /// Each table's name, and its type's.
    pub fn tables(&self) -> impl Iterator<Item = (String, &'static str)> {
        self.0.iter().enumerate().map(|(n, (name, _))| (format!("v{n}"), *name))
    }

    /// The built-in types that a column can have, and that have no patterns here.
    pub fn missing_from(db: &Db) -> Vec<String> {
        let names = TYPES.iter().map(|(name, _)| format!("'{name}'::regtype"));
        db.rows(&format!(
            "SELECT typname FROM pg_type
             WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype IN ('b', 'r', 'm')
               AND typarray <> 0 AND typname <> 'gtsvector' AND oid NOT IN ({})",
            names.collect::<Vec<_>>().join(", ")
        ))
    }

    /// The enum, and for each type a domain, a domain over that, and a domain over its array.
    pub fn create_types(&self, db: &Db) {
        let domains = self.tables().map(|(table, name)| {
            format!(
                "CREATE DOMAIN {table}_inner AS {name};
                 CREATE DOMAIN {table}_outer AS {table}_inner;
                 CREATE DOMAIN {table}_list AS {name}[];"
            )
        });
        let domains: String = domains.collect();
        db.sql(&format!("CREATE TYPE mood AS ENUM ('1', 't', 'so, \"so\"', 'NULL'); {domains}"));
    }

    /// Tables with no key, so that an update or a delete is identified by every value.
    pub fn create_tables(&self, db: &Db) {
        let tables = self.tables().map(|(table, name)| {
            format!(
                "CREATE TABLE {table} (n int, plain {name}, list {name}[], wrapped {table}_outer,
                     list_of_wrapped {table}_outer[], wrapped_list {table}_list);
                 ALTER TABLE {table} REPLICA IDENTITY FULL;"
            )
        });
        db.sql(&tables.collect::<String>());
    }

    /// Gives each table a row 0 of nulls and rows `1..=rows`, which take its patterns in turn.
    pub fn insert(&self, db: &Db, rng: &mut Rng, rows: usize) {
        let mut session = db.session();
        session.sql(USUAL_SETTINGS);
        for ((table, name), (_, patterns)) in self.tables().zip(&self.0) {
            let delimiter = if name == "box" { ";" } else { "," };
            let rows = (1..=rows).map(|n| {
                let [one, other] = [(); 2].map(|()| fill(patterns[n % patterns.len()], rng));
                let [a, b, c] = [(); 3].map(|()| array(patterns, delimiter, rng));
                let values = [one, a, other, b, c].map(|text| format!("$v${text}$v$"));
                format!(", ({n}, {})", values.join(", "))
            });
            let rows: String = rows.collect();
            session.sql(&format!(
                "INSERT INTO {table} VALUES (0, NULL, NULL, NULL, NULL, NULL){rows}"
            ));
        }
    }
}

/// Up to three dimensions, with nulls, and at times with bounds of its own.
fn array(patterns: &[&str], delimiter: &str, rng: &mut Rng) -> String {
    let lengths: Vec<i64> = (0..rng.below(4)).map(|_| rng.range(1..=3)).collect();
    let mut items: Vec<_> = (0..lengths.iter().product())
        .map(|_| match (rng.one_in(6), fill(rng.pick::<&str>(patterns), rng)) {
            (true, _) => "NULL".into(),
            (false, text) => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
        })
        .collect();
    for length in lengths.iter().rev() {
        let nest = |items: &[String]| format!("{{{}}}", items.join(delimiter));
        items = items.chunks(*length as usize).map(nest).collect();
    }
    let low = rng.range(-2..=2);
    let bounds: String = lengths.iter().map(|it| format!("[{low}:{}]", low + it - 1)).collect();
    match (lengths.is_empty(), rng.one_in(4)) {
        (true, _) => "{}".into(),
        (false, true) => format!("{bounds}={}", items[0]),
        (false, false) => items.remove(0),
    }
}

fn fill(pattern: &str, rng: &mut Rng) -> String {
    let parts = pattern.split('`').enumerate();
    parts.map(|(n, part)| if n % 2 == 0 { part.into() } else { generate(part, rng) }).collect()
}

fn generate(word: &str, rng: &mut Rng) -> String {
    const PIECES: [&str; 24] = [
        "a", "é", "日", "🛒", "\u{2028}", "\u{1}", "\u{8}", "\u{b}", "\u{c}", "\u{7f}", " ", "\t",
        "\n", "\r", "\\", "\"", "'", ",", ";", "{", "}", "(", "NULL", "\\.",
    ];
    let mut repeat = |most: i64, piece: fn(&mut Rng) -> String| -> Vec<String> {
        (0..rng.range(1..=most)).map(|_| piece(rng)).collect()
    };
    match word {
        "text" => repeat(12, |rng| rng.pick(&PIECES).to_string()).concat(),
        "word" => repeat(8, |rng| char::from(rng.range(97..=122) as u8).into()).concat(),
        "digits" => repeat(40, |rng| rng.below(10).to_string()).concat(),
        "items" => repeat(3, |rng| generate("json", rng)).join(",\n "),
        "string" => serde_json::Value::from(generate("text", rng)).to_string(),
        "hex" => format!("{:04x}", rng.below(1 << 16)),
        "int" => fill("`-2147483648..2147483647`", rng),
        "float" => fill("`-9..9`.`digits`e`-200..200`", rng),
        "point" => fill("(`int`.`digits`,`-9..9`)", rng),
        "date" => format!("{:04}-{}", rng.range(1..=4000), fill("`1..12`-`1..28`", rng)),
        "time" => fill("`0..23`:`10..59`:`10..58`.`0..999999`", rng),
        "moment" => fill("`date` `time`", rng),
        "json" => {
            let forms = ["true", "`int`.`digits`", "`string`", "[`items`]", "{`string`: `json`}"];
            fill(rng.pick::<&str>(&forms), rng)
        }
        range => {
            let (low, high) = range.split_once("..").expect("a known word or a range");
            rng.range(low.parse().unwrap()..=high.parse().unwrap()).to_string()
        }
    }
}
