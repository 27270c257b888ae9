//! Several destinations on one slot.

mod behind;
mod settings;
mod shop;

use serde_json::Value;

use crate::support::{Rig, row_ids};

/// Writes a config of routes, each a name, a sink and further lines, and has the rig use it.
fn configure(rig: &mut Rig, routes: &[(&str, &str, &str)]) {
    let route = |(name, sink, more): &(&str, &str, &str)| {
        format!("[[route]]\nname = '{name}'\nsink = '{sink}'\n{more}\n")
    };
    rig.write("walstep.toml", routes.iter().map(route).collect::<String>());
    rig.set_env("WALSTEP_CONFIG", "walstep.toml");
}

fn ids_in(rig: &Rig, file: &str) -> Vec<i64> {
    row_ids(&rig.json_lines(file))
}

#[track_caller]
fn status_of(rig: &Rig, route: &str) -> Value {
    let status = &rig.run(&["status", "--json"]).events()[0];
    status["routes"].as_array().unwrap().iter().find(|it| it["name"] == route).unwrap().clone()
}
