//! Valid input for each parser: what the property tests cut and mutate, and the fuzzer's seeds.

use walstep::model::id::{Mark, Origin, Tag};
use walstep::protocol::lsn::Lsn;
use walstep::state::position::{Begun, Choice, Position, Tally};
use walstep::state::record;

const LSN: &[u8] = b"\0\0\0\0\x01\x53\xa7\xc8";
const TIME: &[u8] = b"\0\x03\0\0\0\0\0\0";
const OID: &[u8] = b"\0\0\x40\x01";
const ROW: &[u8] = b"\0\x04t\0\0\0\x017nut\0\0\0\x05a\t\\\nb";

pub fn of(parser: &str) -> Vec<Vec<u8>> {
    let texts = |texts: &[&str]| texts.iter().map(|text| text.as_bytes().to_vec()).collect();
    match parser {
        "frames" => vec![stream()],
        "pgoutput" => messages(),
        "values" => texts(&[
            r#"[0:1][1:2]={{1.50,NULL},{"NULL","a\"b\\"}}"#,
            r#"{"{t,f}";"{}"}"#,
            r#"{"0001-01-01 00:00:00.5+00 BC",infinity}"#,
            "{\n \"a\": [1.10, -1.5e-07, \"x\\\" y\"]}",
            "-1.5e+20",
            "1 2 3",
        ]),
        "debezium" => texts(&[
            "1700:{-12345678901234567890123.50,NaN,1200}",
            "790:-$1,234.50",
            "701:-1.5e-07",
            "1082:0044-03-15 BC",
            "1114:294276-12-31 23:59:59.999999",
            "1184:12021-01-01 00:00:00.5+00 BC",
            "1266:24:00:00.25-15:59:01",
            "1186:-1 years +2 mons 3 days -04:05:06.7",
            r"17:\x00ff",
            "1562:0101",
            "600:(1.5,-2)",
            r#"hstore:"a"=>"x\"y", "b"=>NULL"#,
            "geometry:0107000020E610000000000000",
            "vector:[1,-0.5]",
            "sparsevec:{1:1.5,3:2}/5",
            r#"6f1c09aa","sequence":"[\"24023128\",\"2\"]""#,
        ]),
        "conninfo" => texts(&[
            "postgres://u%40x:p%2Fw@[::1]:5433,db.example.com/shop?sslmode=verify-full&options=-c%20a",
            r"host=/tmp,b port = 1,2 user=u password='it\'s' dbname=shop hostaddr=,127.0.0.1",
            "psql 'postgresql://u:p@h/d?sslrootcert=system&channel_binding=require'",
            "jdbc:postgresql://h/d?ssl=true&user=u&target_session_attrs=read-write",
        ]),
        "config" => {
            let text = "\u{feff}# shop\r\nexport WALSTEP_SLOT = \"shop\"\nWALSTEP_HEADER=A: #1\r\
                        WALSTEP_HEADER='B: $2'\n\nPGHOST=é\n";
            vec![
                text.into(),
                format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            ]
        }
        "toml" => texts(&[
            "\u{feff}slot = 'a' # é\r\nfailover = true\n[[route]]\nname = \"b\"\nbatch = 0x10\n",
            "route = [{ name = 'a', header = ['A: 1', \"\"\"B: 2\"\"\"] }, { name = 'b' }]\n",
        ]),
        "position" => {
            let bytes = record::encode(&position());
            vec![bytes[16..].trim_ascii().to_vec(), bytes]
        }
        "events" => texts(&[
            include_str!("../fixtures/v1/dead-letters.jsonl"),
            r#"{"id":"0000000a-000000000000000b-0000000002","op":"update","schema":"s","table":"é",
                "key":{"a":2},"before":{"a":1},"after":{"b\n":[{"c":1.10}],"a":2},"unchanged":["d"],
                "xid":7,"committed_at":"2024-03-04T10:00:00.5Z","last":false}"#,
            r#"{"id":"0000000a-000000000000000b-0000000001","op":"message","prefix":"p",
                "content_base64":"/wA=","last":true}"#,
            r#"{"source":{"version":"3.6.3.walstep-0000000a","sequence":"[\"11\",\"2\"]","ts_us":5,
                "txId":7,"lsn":11,"schema":"s","table":"t"},"before":{"a":1},"op":"d","ts_ns":5001}"#,
            first_line(include_str!("../fixtures/v3/debezium/dead-letters-with-keys.jsonl")),
            first_line(include_str!("../fixtures/v3/debezium/change-lsn-replayed.jsonl")),
        ]),
        "faulty_config" => texts(&["export PGHOST=a\r\n# é\nslto b\n[a]"]),
        "names" => texts(&["Users.hash", r#""my shop"."a""b.é".c_1"#]),
        "xid_snapshot" => texts(&["10:20:10,14", "4294967294:4294967301:4294967294", "10:10:"]),
        "audit_values" => texts(&[
            r#"[{"new": {"id": 1, "name": "é", "city": null, "hash": "x"}}]"#,
            r#"{"row": "{\"name\": \"a\", \"hash\": \"x\"}"}"#,
            r#""name"=>"a", "city"=>NULL, "hash"=>"x""#,
            r#"{NULL,"(1,a,\"b c\",x)"}"#,
        ]),
        "layouts" => texts(&[
            "+id name hash\nid name hash\n+id name - hash new_hash\nid hash name\nid name old hash",
            "+id hash =g a\n+id secret =g hash\nid b a\nid hash_tmp hash\n id c hash d e",
        ]),
        "template" => texts(&[
            "{{ -after['n'] / 3 + 1_0.5 * -(after.list | last) | fixed(2) }} é {{ -'a' 'b' }}",
            "{% for n in after.list if 0 < n <= 1e1 %}{{ n // 0.3 ~ after.text[::-1] }}{% endfor %}",
            "{% macro m(a) %}{{ -a.b ** 2 }}{% endmacro %}{% set x = {'b': 2} %}{{ m(x) | round }}",
        ]),
        "printf" => {
            texts(&["%+7.2f%% é %#.0lf %-5s %03d", "%(n) 8.1f %(text)s %(n)i %(n).3e %(é)s"])
        }
        "dump" => {
            let header = "\\restrict k\n-- TOC entry 1 (class 1255 OID 7)\n-- Dependencies: 1 5\n\
                          -- Name: f(); Type: FUNCTION; Schema: s; Owner: o\n";
            let statements = [
                r#"CREATE FUNCTION s."é"() SECURITY DEFINER AS $_$ ';$_$; ALTER f OWNER TO "o""";"#,
                r#"GRANT ALL,SELECT(a) ON s.t TO "r" WITH GRANT OPTION; REVOKE ALL ON s FROM r;"#,
                "ALTER TABLE s.t ALTER COLUMN c SET (pg_a=3, b='it''s');",
                "ALTER TABLE s.t ATTACH PARTITION s.p DEFAULT; CREATE TABLE s.t (a pg_catalog.int4);",
                "CREATE EXTENSION IF NOT EXISTS e WITH SCHEMA s; ALTER t ENABLE ALWAYS RULE r;",
            ];
            statements.map(|statements| format!("{header}{statements}").into_bytes()).into()
        }
        "comment" => texts(&[concat!(
            "Created by walstep init for slot a\nwalstep follows: ",
            r#"{"format":2,"publication":1,"schemas":{"s":2},"tables":[{"oid":3,"schema":"s","#,
            r#""table":"é","columns":["a"],"filter":{"condition":"(a > '1')","reads":["a"]}}],"#,
            r#""withheld":[{"oid":4,"until":5}],"predecessors":[6]}"#,
        )]),
        "records" => {
            let sealed = [
                include_str!("../fixtures/v3/backfill/backfill"),
                include_str!("../fixtures/v3/backfill/requests/00001798772400000000-4242.request"),
                include_str!("../fixtures/v3/comparisons"),
                include_str!("../fixtures/v3/content/columns"),
                include_str!("../fixtures/v3/content/suspects"),
                include_str!("../fixtures/v3/cutover"),
                include_str!("../fixtures/v3/file"),
                include_str!("../fixtures/v3/followed/tables"),
                include_str!("../fixtures/v3/paths"),
            ];
            let note = include_str!("../fixtures/v3/reload/lock").trim();
            texts(&[&sealed.map(|record| record[16..].trim())[..], &[note]].concat())
        }
        "event_file" => texts(&[concat!(
            "{\"id\":\"0000000a-000000000000000b-0000000001\",\"last\":true}\n",
            "{\"id\":\"0000000a-000000000000000c-0000000001\",\"last\":false}\nforeign\n",
            "{\"id\":\"0000000a-000000000000000c-0000000002\",\"last\":false}\n",
            r#"{"source":{"version":"3.6.3.walstep-0000000a","sequence":"[\"12\",\"3\"]""#,
        )]),
        "command" => texts(&[r#"MODE='a b' exec "~/é run" -c a\; "$HOME" 2>&1"#, "a $(b) | `c`"]),
        "discord" => texts(&[r#"{"text":"é @here <@1> \ud83d\ude00","n":1.10}"#, "/a?wait=0&b"]),
        other => panic!("no samples for {other}"),
    }
}

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap()
}

/// One pgoutput message of each kind.
pub fn messages() -> Vec<Vec<u8>> {
    let parts: [&[&[u8]]; 11] = [
        &[b"B", LSN, TIME, OID],
        &[b"O", LSN, b"origin\0"],
        &[b"Y", OID, b"\0mood\0"],
        &[b"R", OID, b"public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff"],
        &[b"I", OID, b"N", ROW],
        &[b"U", OID, b"N", ROW],
        &[b"U", OID, b"K", ROW, b"N", ROW],
        &[b"D", OID, b"O", ROW],
        &[b"T\0\0\0\x02\0", OID, OID],
        &[b"M\x01", LSN, b"prefix\0\0\0\0\x02hi"],
        &[b"C\0", LSN, LSN, TIME],
    ];
    parts.map(<[_]>::concat).into()
}

pub fn stream() -> Vec<u8> {
    let frame =
        |tag: u8, body: &[u8]| [&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat();
    let data = |payload: Vec<u8>| frame(b'd', &[b"w", LSN, LSN, TIME, &payload].concat());
    let others = [
        frame(b'd', &[b"k", LSN, TIME, b"\x01"].concat()),
        frame(b'E', b"SERROR\0C55006\0Min use\0Ddetail\0\0"),
        frame(b'D', b"\0\x02\xff\xff\xff\xff\0\0\0\x061\t0/30"),
        frame(b'c', b""),
    ];
    messages().into_iter().map(data).chain(others).flatten().collect()
}

pub fn position() -> Position {
    Position {
        last_commit: None,
        origin: Origin { system_id: u64::MAX, database: "shop \"é\"".into(), timeline: 2 },
        tag: Tag(0x5d41_c0de),
        sink: "webhook".into(),
        delivered: Lsn(0x153_a7c8),
        begun: Some(Begun { lsn: Lsn(9), outbox: Some("mail".into()), undecided: 2 }),
        last_run: Some(Choice { when: Some(7), rows: None, outbox: None }),
        partial: Some(Mark { lsn: Lsn(0x153_b000), seq: 7 }),
        tally: Tally {
            last_delivery_at: Some(1),
            dead_lettered: 2,
            rejections_in_a_row: 3,
            period: None,
        },
    }
}
