//! Names in a filter or a template that can never match.

use super::notify;
use crate::support::{Pg, Receiver, Rig};

#[test]
fn run_and_doctor_warn_of_a_name_that_no_event_can_have() {
    let source = Pg::with(&[("max_slot_wal_keep_size", "1GB")]);
    let ntfy = Receiver::ok();
    let rig = Rig::shop(&source);
    let slips = [
        "--when",
        "table in ['purchsaes', 'refunds'] and schema == 'shop' and op != 'INSERT'",
        "--message",
        "{% for line in events %}{{ line.after.quantiy }}{{ line.before.price }}{% endfor %}",
        "--title",
        "{{ events[0].key.product_id }} {{ events[0].after['buyer'] }}",
        "--exclude-column",
        "purchases.buyer",
        "--per",
        "transaction",
    ];
    let warnings = [
        "--when names the table purchsaes, which is not published",
        "Did you mean purchases?",
        "`walstep init --table refunds`",
        "--when names the schema shop",
        "--when names the operation INSERT",
        "--message uses after.quantiy",
        "Did you mean quantity?",
        "--message uses before.price, whose old values",
        "ALTER TABLE public.purchases REPLICA IDENTITY FULL;",
        "--title uses key.product_id",
        "--title uses after.buyer, which --exclude-column hides",
    ];
    let sink = ntfy.as_ntfy();
    let doctor = |args: &[&str]| rig.run(&[&["doctor", "--sink", &sink], args].concat());
    doctor(&slips).exits(0).prints(&warnings).prints(&["0 failures, 8 warnings"]);
    doctor(&["--lookup", "it=SELECT nothing"]).exits(1).prints(&["FAIL", "--lookup it"]);
    assert!(!rig.state("columns").exists(), "doctor changes nothing");
    notify(&rig, &ntfy, &slips).exits(0).says(&warnings);

    source.sql("ALTER TABLE purchases REPLICA IDENTITY FULL");
    let sound = ["--when", "table == 'purchases' and before.price < after.price and key.id > 0"];
    doctor(&sound).exits(0).prints(&["0 failures, 0 warnings"]);
    notify(&rig, &ntfy, &sound).exits(0).hides(&["WARN"]);
}
