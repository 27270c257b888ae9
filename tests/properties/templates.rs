//! Templates by themselves: what each filter gives, and that no data makes one panic.

use serde_json::value::RawValue;
use serde_json::{Value, json};
use walstep::error::Kind;
use walstep::template::{Context, Scope};

use crate::rng::Rng;

fn render(source: &str, after: &str) -> walstep::error::Result<String> {
    Scope::default()
        .text("--message", source)?
        .render(&Context::from_json(&format!(r#"{{"after":{after}}}"#)))
}

#[track_caller]
fn check(after: &str, cases: &[(&str, &str)]) {
    for (expression, want) in cases {
        let got = render(&format!("{{{{ {expression} }}}}"), after);
        assert_eq!(got.map_err(|error| error.to_string()).as_deref(), Ok(*want), "{expression}");
    }
}

#[test]
fn numbers_stay_exact_in_literals_and_in_filters_that_compare() {
    let after = r#"{"big":9007199254740993.10,"list":[10,9.50,null,100.00,-2],
        "lines":[{"price":10},{"price":9.5},{"price":10.5}],"by":{"a":10,"b":9.5}}"#;
    check(
        after,
        &[
            ("after.big == 9007199254740993.1", "true"),
            ("after.big > 9007199254740993.09", "true"),
            ("after.big in [1, 9_007_199_254_740_993.100]", "true"),
            ("after.big is gt 9007199254740993.11", "false"),
            ("0.1 + 0.2", "0.3"),
            ("0.1 + 0.2 == 0.3", "true"),
            ("-19.90 ~ ' 1.50 ' ~ 1e3", "-19.90 1.50 1000"),
            ("1 < 1.5 < after.big", "true"),
            ("after.list | min", "-2"),
            ("after.list | max", "100.00"),
            ("[after.big, 9007199254740994] | max", "9007199254740994"),
            ("[after.big, 9007199254740994] | min", "9007199254740993.10"),
            ("after.list | sort", "[null,-2,9.50,10,100.00]"),
            (
                "after.lines | sort(attribute='price', reverse=true) | map(attribute='price')",
                "[10.5,10,9.5]",
            ),
            ("after.by | dictsort(by='value')", r#"[["b",9.5],["a",10]]"#),
            ("after.list | select('in', [10.0, 9.5])", "[10,9.50]"),
            ("[after.big] == [9007199254740993.2]", "false"),
            ("-after.big", "-9007199254740993.10"),
            ("(1 - after.big) | abs", "9007199254740992.10"),
            ("after.big | int", "9007199254740993"),
            ("7 / 2.0", "3.5"),
            ("'%.1f' | format(2.25 + 1.1)", "3.4"),
        ],
    );
}

#[test]
fn division_rounding_and_format_pass_through_no_float() {
    check(
        r#"{"big":9007199254740993,"price":2.675,"wei":100000000000000000000000000000000000000001}"#,
        &[
            ("after.big / 1", "9007199254740993.0"),
            ("9007199254740993 / 2", "4503599627370496.5"),
            ("0.3 / 0.1", "3.0"),
            ("-2 / 3", "-0.6666666666666667"),
            ("1 / 3000", "0.0003333333333333333"),
            ("0 / 5", "0.0"),
            ("2 + 12 / 2 / 3 * 2", "6.0"),
            ("after.wei / 10 ** 18", "100000000000000000000000.0"),
            ("after.wei + 1", "100000000000000000000000000000000000000002"),
            ("after.wei * 0.5", "50000000000000000000000000000000000000000.5"),
            ("after.wei % 10", "1"),
            (
                "[0.3 // 0.1, 0.3 % 0.1, -7.5 // 2, -7.5 % 2, (0 - after.big) % 2]",
                "[3.0,0.0,-4.0,0.5,1]",
            ),
            ("1.1 ** 2", "1.21"),
            ("9 ** 0.5", "3.0"),
            ("250 * 10 ** -2", "2.50"),
            ("[5, 6, 7][after.price | round - 1]", "7"),
            ("range(4 / 2) | length", "2"),
            ("(4 / 2) is even", "true"),
            ("after.price | round(2)", "2.68"),
            ("1.005 | round(2)", "1.01"),
            (
                "[-2.5 | round, 19.90 | round(4), 3 | round(2), 1250 | round(-2)]",
                "[-3.0,19.9,3,1300]",
            ),
            ("(after.big + 0.25) | round(1)", "9007199254740993.3"),
            ("'9007199254740993.5' | int", "9007199254740993"),
            (
                "'%.2f%% of %s, %s' | format(after.price, 'it', 1234567.80)",
                "2.68% of it, 1234567.80",
            ),
            (
                "'%+07.1f|%-6.1f|%6.0f|%03d' | format(0.25, -0.25, 2.5, 7)",
                "+0000.3|-0.3  |     3|007",
            ),
            ("'%(price).2f %(big)d' | format(after)", "2.68 9007199254740993"),
            ("'%d' | format(after.wei)", "100000000000000000000000000000000000000001"),
        ],
    );
}

#[test]
fn format_finds_a_column_by_any_name_and_rejects_a_name_that_is_missing_or_unclosed() {
    let after = r#"{"größe":"XL","prix €":2.675,"n":7}"#;
    check(
        after,
        &[
            ("'%(größe)3s|%(prix €).2f|%(n)02x%%|%(größe)s' | format(after)", " XL|2.68|07%|XL"),
            ("'%(a)s %(b)d' | format(a='é', b=1)", "é 1"),
        ],
    );
    let broken = ["%(größe", "%(größe)%", "%(n)(größe)s"].map(|format| (format, "%%"));
    for (format, cause) in broken.into_iter().chain([("%(höhe)s", "%(höhe)")]) {
        let error = render(&format!("{{{{ '{format}' | format(after) }}}}"), after).unwrap_err();
        assert!(error.to_string().contains(cause), "{format}: {error}");
    }
}

#[test]
fn a_minus_applies_after_attributes_subscripts_and_calls_and_before_filters() {
    check(
        r#"{"unit price":2.50,"list":[1,{"n":2}],"name":"unit price","n":1}"#,
        &[
            ("-after['unit price']", "-2.50"),
            ("-after[after.name]", "-2.50"),
            ("-after.list[-after.n].n", "-2"),
            ("-after.list.0", "-1"),
            ("- -after.list[:1][0]", "1"),
            ("-(after.list | last).n", "-2"),
            ("-[1, 2][1] - {'a': 1}.a", "-3"),
            ("-range(5)[3]", "-3"),
            ("3 -after['n'] * 2 -1.5", "-0.5"),
            ("-after['n'] | abs", "1"),
            ("0 is gt -after['n']", "true"),
            ("(after if after.n else -after.n).n", "1"),
            ("not after['n']", "false"),
        ],
    );
}

#[test]
fn slices_count_as_in_python() {
    check(
        r#"{"text":"aébcd","empty":"","list":[0,1,2,3,4]}"#,
        &[
            ("after.text[1:3]", "éb"),
            ("after.text[-2:]", "cd"),
            ("after.text[::-2]", "dba"),
            ("after.empty[::-1]", ""),
            ("after.list[3:0:-1]", "[3,2,1]"),
            ("after.list[1:4:-1]", "[]"),
            ("after.list[-9:9:2]", "[0,2,4]"),
            ("after.list[-1]", "4"),
            ("after.nothing[:2]", "[]"),
        ],
    );
}

#[test]
fn fixed_rounds_halves_away_from_zero_and_keeps_every_digit() {
    check(
        r#"{"none":null,"nan":"NaN","text":"1.005"}"#,
        &[
            ("2.5 | fixed(0)", "3"),
            ("-2.5 | fixed(0)", "-3"),
            ("1.005 | fixed(2)", "1.01"),
            ("after.text | fixed(places=2)", "1.01"),
            ("999.995 | fixed(2)", "1000.00"),
            ("-0.004 | fixed(2)", "0.00"),
            ("0.005 | fixed(2)", "0.01"),
            ("0.0005 | fixed(2)", "0.00"),
            ("3 | fixed(2)", "3.00"),
            ("1250 | fixed(-2)", "1300"),
            ("49 | fixed(-2)", "0"),
            ("(2 / 3) | fixed(3)", "0.667"),
            (
                "123456789012345678901234567890123456789012.345 | fixed(2)",
                "123456789012345678901234567890123456789012.35",
            ),
            ("after.none | fixed(2)", ""),
            ("after.nan | fixed(2)", "NaN"),
        ],
    );
}

#[test]
fn date_takes_each_form_that_postgres_prints() {
    check(
        r#"{"at":"2026-07-01T22:30:00.5+00:00","none":null}"#,
        &[
            ("after.at | date('%F %T%.3f %Z')", "2026-07-01 22:30:00.500 UTC"),
            ("after.at | date('%d.%m. %H:%M %Z', 'Europe/Berlin')", "02.07. 00:30 CEST"),
            (
                "after.at | date('%a %-d %b, %I:%M %p', zone='America/New_York')",
                "Wed 1 Jul, 06:30 PM",
            ),
            ("'2026-01-01T22:30:00' | date('%R', 'Europe/Berlin')", "23:30"),
            ("'2026-12-25T05:07:17.123456Z' | date('%s')", "1798175237"),
            ("'2026-01-01' | date('%F', 'America/New_York')", "2026-01-01"),
            ("86400.5 | date('%F')", "1970-01-02"),
            ("after.none | date('%F')", ""),
            ("'-infinity' | date('%F')", "-infinity"),
            ("'0044-03-15 BC' | date('%F')", "0044-03-15 BC"),
            ("'12026-01-01T00:00:00' | date('%F')", "12026-01-01T00:00:00"),
        ],
    );
    assert_eq!(render("{{ after | date('%F') }}", r#""soon""#).unwrap_err().kind(), Kind::Rejected);
}

#[test]
fn fromjson_reads_a_text_as_a_json_column_is_read() {
    let text = " { \"b\" : [ 1.50 , { } , \"]\\\"\" ] ,\n\"a\": 1, \"\\u0061\": 2, \"\": null } ";
    check(
        &json!({"text": text, "document": {"a": 1}}).to_string(),
        &[
            ("after.text | fromjson", r#"{"":null,"a":2,"b":[1.50,{},"]\""]}"#),
            ("(after.text | fromjson).b[0]", "1.50"),
            ("(after.text | fromjson).b | length", "3"),
            ("'a' in after.text | fromjson", "true"),
            ("(after.document | fromjson).a", "1"),
            ("(after.nothing | fromjson).a", ""),
        ],
    );
    assert_eq!(render("{{ after | fromjson }}", r#""{oops""#).unwrap_err().kind(), Kind::Rejected);
}

#[test]
fn a_template_that_could_never_work_is_refused_when_it_is_compiled() {
    for (source, cause) in [
        ("{{ after.at | date('%F', 'Europe/Berlim') }}", "Europe/Berlim"),
        ("{{ after.at | date('%') }}", "format"),
        ("{{ after.at | date }}", "format"),
        ("{{ after.price | fixed }}", "places"),
        ("{{ after.price | fixed('two') }}", "places"),
        ("{{ after.name | replace('a') }}", "replace"),
        ("{{ after.name | upper(1) }}", "upper"),
        ("{{ after.name | uper }}", "uper"),
        ("{{ after.list | map('uper') }}", "unknown filter"),
        ("{{ after.name.upper() }}", "unknown method"),
        ("{{ product(after.id) }}", "--lookup product"),
        ("{% include 'other' %}", "include"),
    ] {
        let error = Scope::default().text("--message", source).err().expect(source);
        assert_eq!(error.kind(), Kind::Usage, "{source}");
        assert!(error.to_string().contains(cause), "{source}: {error}");
    }
}

#[test]
fn a_json_template_keeps_text_as_text_on_every_path() {
    let text = "\", \"admin\": true, \"x\": \"\\ \n\u{1b}\u{7f}\u{9b} é";
    let context = Context::from_json(&json!({"after": {"text": text}}).to_string());
    for inner in [
        "{{ after.text }}",
        "{{ after.text | safe }}",
        "{{ [after.text] | join }}",
        "{% set it %}{{ after.text }}{% endset %}{{ it }}",
        "{% macro show(it) %}{{ it }}{% endmacro %}{{ show(after.text) }}",
        "{{ after.text | tojson | fromjson }}",
    ] {
        let source = format!(r#"{{"text": "{inner}", "row": {{{{ after | tojson }}}} }}"#);
        let body = Scope::default().json("--body", &source).unwrap().render(&context).unwrap();
        assert!(!body.contains(char::is_control), "{body:?}");
        let body: Value = serde_json::from_str(&body).unwrap();
        assert_eq!(body, json!({"text": text, "row": {"text": text}}), "{inner}");
    }
    let bare = Scope::default().json("--body", r#"{"text": {{ after.text }} }"#).unwrap();
    assert_eq!(bare.render(&context).unwrap_err().kind(), Kind::Rejected);
}

/// The names of minijinja's own `filters` or `tests`, which only its debug output lists.
fn stock_names(kind: &str) -> Vec<String> {
    let environment = format!("{:?}", minijinja::Environment::new());
    let (_, rest) = environment.split_once(&format!(" {kind}: [")).unwrap();
    let names = rest.split_once(']').unwrap().0.split(", ").map(|name| name.trim_matches('"'));
    names.filter(|name| name.starts_with(char::is_alphabetic)).map(String::from).collect()
}

/// Each expression gets every value as `A`, and every pair of values as any two of `A`, `B`, `C`.
#[test]
fn no_value_makes_a_filter_a_test_or_an_operator_panic() {
    let values = r#"[null, true, 0, -1, 3, 2000000000, 9223372036854775807, -9223372036854775808,
        -170141183460469231731687303715884105728, 0.0, -2.50, 1e999, "", "a", "é\nÉ b", "a.b,0",
        "%s", "%(a)5.2é", "%.70000f", "%5.1s|%c|%#x|%-+08.3e|%g", "%c", "%.0g", "%010.400g", "%é", "value", "in",
        "upper", "2026-01-01T00:00:00", [], [1, 2.5, "a", null, [], {}], [{"a": 1}, 2, {"a": {"b": 0.5}}],
        {}, {"a": 1, "width": 3}]"#;
    let values: Vec<&RawValue> = serde_json::from_str(values).unwrap();
    let count = values.len();
    let shift = Rng::from_env(7).below(count);
    let event = |index: usize| {
        let [a, b, c] = [index, index / count, index + index / count + shift];
        let [a, b, c] = [a, b, c].map(|place| values[place % count]);
        format!(r#"{{"after":{{"a":{a},"b":{b},"c":{c}}}}}"#)
    };
    let events: Vec<_> = (0..count * count).map(event).collect();
    let contexts: Vec<_> = events.iter().map(|event| Context::from_json(event)).collect();

    // Gives how many events had a result, and not a rejection.
    let results_of = |form: &str| {
        let source = form.replace('A', "after.a").replace('B', "after.b").replace('C', "after.c");
        let template = Scope::default().text("--message", &format!("{{{{ {source} }}}}"));
        // A filter or a test that cannot go without an argument is refused at the start.
        let Ok(template) = template else { return 0 };
        let needed = if form.contains('B') { events.len() } else { count };
        let mut results = 0;
        for (index, (event, context)) in events.iter().zip(&contexts).take(needed).enumerate() {
            let run = std::panic::AssertUnwindSafe(|| template.render(context));
            match std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("{form} with {event}")) {
                Ok(_) => results += 1,
                Err(error) => {
                    assert_eq!(error.kind(), Kind::Rejected, "{form} with {event}");
                    // No further pair would get past this refusal, which most calls meet.
                    if index >= count && error.to_string().contains("too many arguments") {
                        break;
                    }
                }
            }
        }
        results
    };

    let mut forms: Vec<String> =
        ["A[B:C]", "A[:B:C]", "A[B::C]", "A[B]", "-A", "A < B <= C"].map(String::from).into();
    let operators = "+ - * / // % ** ~ == != < <= > >= in".split(' ');
    forms.extend(operators.map(|operator| format!("A {operator} B")));
    forms.extend(["A | sort(attribute=B)", "A | map(attribute=B)", "range(A)"].map(String::from));
    let mut results: Vec<_> = forms.into_iter().map(|form| (results_of(&form), form)).collect();
    let own_filters = ["date", "fixed", "fromjson", "tojson"].map(String::from);
    let filters = stock_names("filters").into_iter().chain(own_filters);
    let tests = stock_names("tests").into_iter().chain(["null".to_owned()]);
    let calls = filters.map(|name| format!("A | {name}"));
    for call in calls.chain(tests.map(|name| format!("A is {name}"))) {
        let forms = ["", "(B)", "(B, C)"].map(|arguments| format!("{call}{arguments}"));
        results.push((forms.iter().map(|form| results_of(form)).sum(), call));
    }
    let untried: Vec<_> = results.iter().filter(|(results, _)| *results == 0).collect();
    assert!(untried.is_empty(), "these never gave a result: {untried:?}");
    let results: usize = results.iter().map(|(results, _)| results).sum();
    assert!(results > 1000, "only {results} runs gave a result");
}
